#include "in_process/program/python/frames.h"

#include <bit>
#include <utility>

#include "common/layouts/python_fields.h"
#include "in_process/guard/signals.h"
#include "in_process/program/python/interpreter.h"
#include "in_process/program/runtime/process.h"

namespace memprobe::guard {
namespace {

/// It is filled in once, and `is_ready` is set last.
constinit struct {
  PythonLayout layout;
  const void* code_type;
  const void* string_type;
  const void* cell_type;
  int (*line_at)(std::uintptr_t, int);
  std::atomic<bool> is_ready;
} reader{};

PythonFields<const OwnMemory> fields() { return {kOwnMemory, reader.layout}; }

bool has_type(std::uintptr_t object, const void* type) {
  return object != 0 && field(object, reader.layout.ob_type) == address_of(type);
}

/// Anything but a string has no characters.
StringData string_in(std::uintptr_t code, int offset) {
  const std::uintptr_t string = field(code, offset);
  return has_type(string, reader.string_type) ? fields().string_data(string) : StringData{};
}

bool string_has(const StringData& string, std::string_view part, bool at_end) {
  std::uint64_t at = at_end ? string.length - part.size() : 0;
  return string.length >= part.size() && std::ranges::all_of(part, [&](char one) {
           return fields().character_at(string, at++) == static_cast<unsigned>(one);
         });
}

/// The address of a string may be used again for another, so its characters count too.
std::uint64_t key_of(const StringData& string) {
  std::uint64_t key = string.characters;
  for (std::uint64_t at = 0; at < string.length; at += 8) key = std::rotl(key, 7) + field(string.characters + at, 0);
  return key;
}

/// Reads the table of locations of 3.11 and later, since PyCode_Addr2Line takes a lock in some free-threaded releases.
/// Only an entry's first byte has its top bit set. That byte holds the entry's form, and how many instructions it
/// covers.
int line_in_table(std::uintptr_t code, int offset) {
  enum Form : unsigned { same_line = 10, two_lines_on = 12, no_columns = 13, long_form = 14, no_line = 15 };
  const std::uintptr_t table = field(code, reader.layout.co_linetable);
  const auto* byte = reinterpret_cast<const std::uint8_t*>(bytes_at(table) + reader.layout.bytes_data);
  int line = field<int>(code, reader.layout.co_firstlineno);
  for (const std::uint8_t* end = byte + field(table, reader.layout.ob_size); byte < end && offset >= 0; ++byte) {
    if (*byte < 0x80) continue;
    const unsigned form = *byte >> 3U & 15U;
    offset -= 2 * static_cast<int>((*byte & 7U) + 1);
    if (form == no_line && offset < 0) return 0;
    if (form > same_line && form <= two_lines_on) line += static_cast<int>(form - same_line);
    if (form != no_columns && form != long_form) continue;
    unsigned change = 0;  // in groups of six bits, with its sign in the lowest bit
    for (unsigned shift = 0; shift == 0 || ((*byte & 64U) != 0 && shift < 32); shift += 6)
      change |= (*++byte & 63U) << shift;
    line += (change & 1U) != 0 ? -static_cast<int>(change >> 1U) : static_cast<int>(change >> 1U);
  }
  return line;
}

bool reads_as_python_does() {
  PyObject* (*running_frame)() = nullptr;
  int (*line_of_frame)(PyObject*) = nullptr;
  if (!resolve(running_frame, "PyEval_GetFrame") || !resolve(line_of_frame, "PyFrame_GetLineNumber")) return false;
  PythonFrames frames(python_thread());
  PyObject* running = running_frame();
  if (!frames.advance()) return running == nullptr;
  PythonFrameText text;
  frames.decode(text);
  return running != nullptr && text.line == std::max(line_of_frame(running), 0) && text.file[0] != 0;
}

}  // namespace

/// A newer version is given the newest layout, which it must then prove.
bool learn_python_frames(const PythonPlace& place) {
  std::optional<PythonLayout> layout;
  for (int minor = std::min(static_cast<int>(place.minor_version), kNewestPython); minor > 0 && !layout; --minor)
    layout = python_layout(minor, place.is_free_threaded != 0);
  if (!layout || !resolve(reader.code_type, "PyCode_Type") || !resolve(reader.string_type, "PyUnicode_Type") ||
      !resolve(reader.cell_type, "PyCell_Type") || !resolve(reader.line_at, "PyCode_Addr2Line"))
    return false;
  reader.layout = *layout;
  reader.is_ready = true;
  bool is_proven = false;
  faults([&] { is_proven = reads_as_python_does(); });
  return reader.is_ready = is_proven;
}

PythonFrames::PythonFrames(const void* thread)
    : next_frame_(thread != nullptr && reader.is_ready ? fields().innermost_frame(address_of(thread)) : 0) {}

bool PythonFrames::advance() {
  for (std::size_t skipped = 0; next_frame_ != 0 && depth_ + skipped < kMaxPythonFrames; ++skipped) {
    frame_ = std::exchange(next_frame_, field(next_frame_, reader.layout.f_previous));
    code_ = fields().code_of(frame_);
    if (fields().is_interpreters_own(frame_) || !has_type(code_, reader.code_type)) continue;
    offset_ = fields().running_offset(frame_);
    ++depth_;
    return true;
  }
  return false;
}

std::uint64_t PythonFrames::key() const {
  const PythonLayout& layout = reader.layout;
  const std::uint64_t place =
      std::uint64_t{field<unsigned>(code_, layout.co_firstlineno)} << 32U | static_cast<unsigned>(offset_);
  return mix(mix(code_ + std::rotl(key_of(string_in(code_, layout.co_name)), 32), place),
             key_of(string_in(code_, layout.co_filename)));
}

bool PythonFrames::file_has(std::string_view part, bool at_end) const {
  return string_has(string_in(code_, reader.layout.co_filename), part, at_end);
}

/// Where `self` is shared with an inner function, its slot has a cell, or before Python 3.11 nothing. That call is made
/// by `_wrapped_call_impl`, which comes next.
std::uintptr_t PythonFrames::called_module() const {
  if (!string_has(string_in(code_, reader.layout.co_name), "_call_impl", true) ||
      !file_ends_with("/nn/modules/module.py"))
    return 0;
  const std::uintptr_t self = field(frame_, reader.layout.f_localsplus) & ~kStackTagBits;
  return has_type(self, reader.cell_type) ? field(self, reader.layout.header_bytes()) : self;
}

void PythonFrames::decode(PythonFrameText& into) const {
  fields().copy_as_utf8(string_in(code_, reader.layout.co_filename), into.file);
  fields().copy_as_utf8(string_in(code_, reader.layout.co_name), into.function);
  into.line =
      std::max(reader.layout.frames_are_objects() ? reader.line_at(code_, offset_) : line_in_table(code_, offset_), 0);
}

RunningModule innermost_module(const void* thread) {
  RunningModule module;
  const bool faulted =
      thread != nullptr && faults([&] {
        for (PythonFrames frames(thread); frames.advance(); module.depth += module.object != 0 ? 1 : 0) {
          if (module.object == 0) module.object = frames.called_module();
        }
        if (module.object != 0) module.type = field(module.object, reader.layout.ob_type);
      });
  return faulted ? RunningModule() : module;
}

void copy_name_of_type(std::uint64_t type, std::span<char> into) {
  std::ranges::fill(into, 0);
  if (type == 0) return;
  faults([&] {
    const char* name = field<const char*>(type, reader.layout.tp_name);
    std::copy_n(name, strnlen(name, into.size() - 1), into.begin());
  });
}

std::uint64_t python_stack_key(const void* thread) {
  std::uint64_t key = 0;
  const bool faulted = thread != nullptr && faults([&] {
                         for (PythonFrames frames(thread); frames.advance();) key = mix(key, frames.key()) | 1U;
                       });
  return faulted ? 0 : key;
}

}  // namespace memprobe::guard

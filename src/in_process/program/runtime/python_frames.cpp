#include "in_process/program/runtime/python_frames.h"

#include <bit>
#include <cstdlib>
#include <cstring>
#include <span>
#include <utility>

#include "in_process/guard/signals.h"
#include "in_process/program/runtime/process.h"
#include "in_process/program/runtime/python.h"

namespace memprobe::guard {
namespace {

/// Offsets in bytes, from CPython's headers. They hold from a minor version on, with a GIL and without.
struct FrameLayout {
  long minor_version;
  int frame;      ///< in the thread's state
  int in_cframe;  ///< if that leads to a `_PyCFrame` first; else -1
  int code;
  int caller;
  int instruction;
  int globals;
  int locals;        ///< -1 where they end a frame object
  int in_generator;  ///< -1 where a frame is an object of its own
};
constexpr std::array<FrameLayout, 6> kFrameLayouts{{
    {0, 24, -1, 32, 24, 104, 48, -1, -1},
    {10, 24, -1, 32, 24, 96, 48, -1, -1},
    {11, 56, 8, 32, 48, 56, 8, 72, 80},
    {12, 56, 0, 0, 8, 56, 24, 72, 72},
    {13, 72, -1, 0, 8, 56, 24, 72, 72},
    {14, 72, -1, 0, 8, 56, 24, 80, 72},
}};
constexpr int kFrameInFrameObject = 24;
constexpr int kTypeBasicSize = 32;
constexpr int kBytecodeIn311 = 184;
constexpr int kOwnerIn312 = 70;
constexpr char kOwnedByCStack = 3;
/// From 3.14 on, a frame's pointers have flags in these bits. With both, it is a number.
constexpr std::uintptr_t kTagBits = 3;

/// These offsets differ between builds too, so they are found in objects with known contents.
struct ObjectLayout {
  int type;  ///< the length of a string or of bytes follows it
  int characters;
  int bytes;
  int file;
  int function;
  int first_line;
  int line_table;
};

struct FrameApi {
  const void* code_type;
  const void* string_type;
  const char* (*version)();
  PyObject* (*new_code)(const char*, const char*, int);
  PyObject* (*attribute)(PyObject*, const char*);
  const char* (*bytes_in)(PyObject*);
  PyObject* (*running_frame)();
  int (*line_of_frame)(PyObject*);
  // Only these may be called without the GIL.
  std::uint32_t (*character)(std::uintptr_t, std::ptrdiff_t);
  int (*next_entry)(std::uintptr_t, std::ptrdiff_t*, std::uintptr_t*, std::uintptr_t*);
  int (*line_at)(std::uintptr_t, int);
  int (*offset_of)(std::uintptr_t);  ///< from 3.12 on
};

constinit FrameApi frame_api{};
constinit ObjectLayout objects{};
constinit std::atomic<const FrameLayout*> frame_layout = nullptr;

bool has_type(std::uintptr_t object, const void* type) {
  return object != 0 && field(object, objects.type) == address_of(type);
}

std::ptrdiff_t length_of(std::uintptr_t object) { return field<std::ptrdiff_t>(object, objects.type + 8); }

/// The address of a string may be used again for another, so its characters count too.
std::uint64_t string_key(std::uintptr_t string) {
  std::uint64_t key = string;
  const std::ptrdiff_t length = characters_in(string);
  for (std::ptrdiff_t at = 0; at < length; at += 8) key = std::rotl(key, 7) + field(string, objects.characters + at);
  return key;
}

/// Reads the table of locations of 3.11 and later, since PyCode_Addr2Line takes a lock in some free-threaded releases.
/// Only an entry's first byte has its top bit set. That byte holds the entry's form, and how many instructions it
/// covers.
int line_in_table(std::uintptr_t code, int offset) {
  enum Form : unsigned { same_line = 10, two_lines_on = 12, no_columns = 13, long_form = 14, no_line = 15 };
  const std::uintptr_t table = field(code, objects.line_table);
  const auto* byte = reinterpret_cast<const std::uint8_t*>(bytes_at(table) + objects.bytes);
  int line = field<int>(code, objects.first_line);
  for (const std::uint8_t* end = byte + length_of(table); byte < end && offset >= 0; ++byte) {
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

/// The interpreter has frames of its own where C calls Python, and from 3.13 on where it calls `__init__`. The code of
/// the latter has one name for its file and its function.
bool is_interpreters_own(std::uintptr_t frame, std::uintptr_t code, const FrameLayout& layout) {
  if (!has_type(code, frame_api.code_type)) return true;
  if (layout.minor_version == 12) return field<char>(frame, kOwnerIn312) == kOwnedByCStack;
  return layout.minor_version > 12 && field(code, objects.file) == field(code, objects.function);
}

int running_offset(std::uintptr_t frame, std::uintptr_t code, const FrameLayout& layout) {
  if (frame_api.offset_of != nullptr) return frame_api.offset_of(frame);
  if (layout.minor_version == 11) return static_cast<int>(field(frame, layout.instruction) - code - kBytecodeIn311);
  return field<int>(frame, layout.instruction) * (layout.minor_version == 10 ? 2 : 1);
}

template <typename Value>
int offset_in(PyObject* object, Value wanted) {
  int offset = 0;
  while (field<Value>(address_of(object), offset) != wanted) offset += sizeof wanted;
  return offset;
}

/// It keeps the few objects that it makes.
bool learn_objects(bool has_line_table) {
  constexpr int kFirstLine = 0x5eed11;
  PyObject* code = frame_api.new_code("file", "function", kFirstLine);
  if (code == nullptr) return false;
  PyObject* file = frame_api.attribute(code, "co_filename");
  PyObject* table = frame_api.attribute(code, has_line_table ? "co_linetable" : "co_lnotab");
  if (file == nullptr || table == nullptr) return false;
  objects = {.type = offset_in(code, address_of(frame_api.code_type)),
             .characters = offset_in(file, std::array{'f', 'i', 'l', 'e'}),
             .bytes = static_cast<int>(address_of(frame_api.bytes_in(table)) - address_of(table)),
             .file = offset_in(code, address_of(file)),
             .function = offset_in(code, address_of(frame_api.attribute(code, "co_name"))),
             .first_line = offset_in(code, kFirstLine),
             .line_table = has_line_table ? offset_in(code, address_of(table)) : 0};
  return true;
}

bool reads_as_python_does() {
  static PythonFrameText text;
  PythonFrames frames(python_thread());
  PyObject* running = frame_api.running_frame();
  if (!frames.advance()) return running == nullptr;
  frames.decode(text);
  return running != nullptr && text.line == std::max(frame_api.line_of_frame(running), 0) &&
         python_stack_key(python_thread()) != 0;
}

}  // namespace

std::ptrdiff_t characters_in(std::uintptr_t string) {
  return has_type(string, frame_api.string_type) ? length_of(string) : 0;
}

std::uint32_t character_at(std::uintptr_t string, std::ptrdiff_t position) {
  return frame_api.character(string, position);
}

/// Python's own encoders allocate.
void copy_as_utf8(std::uintptr_t string, std::span<char> into) {
  std::size_t used = 0;
  const std::ptrdiff_t length = characters_in(string);
  for (std::ptrdiff_t at = 0; at < length && used + 4 < into.size(); ++at) {
    const std::uint32_t code = character_at(string, at);
    // A byte of a file's name that is not UTF-8 is kept as a lone surrogate.
    const bool is_byte = code < 0x80 || (code >= 0xdc80 && code <= 0xdcff);
    const unsigned following = is_byte ? 0 : (code < 0x800 ? 1 : (code < 0x10000 ? 2 : 3));
    into[used++] = static_cast<char>(is_byte ? code : 0xff80U >> following | code >> (6 * following));
    for (unsigned left = following; left-- > 0;) into[used++] = static_cast<char>(0x80U | (code >> (6 * left) & 0x3fU));
  }
  into[used] = 0;
}

bool learn_python_frames() {
  FrameApi& api = frame_api;
  resolve(api.offset_of, "PyUnstable_InterpreterFrame_GetLasti");
  dlerror();
  if (!(resolve(api.code_type, "PyCode_Type") && resolve(api.string_type, "PyUnicode_Type") &&
        resolve(api.version, "Py_GetVersion") && resolve(api.new_code, "PyCode_NewEmpty") &&
        resolve(api.attribute, "PyObject_GetAttrString") && resolve(api.bytes_in, "PyBytes_AsString") &&
        resolve(api.running_frame, "PyEval_GetFrame") && resolve(api.line_of_frame, "PyFrame_GetLineNumber") &&
        resolve(api.character, "PyUnicode_ReadChar") && resolve(api.line_at, "PyCode_Addr2Line") &&
        resolve(api.next_entry, "PyDict_Next")))
    return false;
  const long minor_version = std::strtol(api.version() + std::strlen("3."), nullptr, 10);
  bool proven = false;
  faults([&] {
    if (!learn_objects(minor_version >= 11)) return;
    frame_layout = &*std::prev(std::ranges::upper_bound(kFrameLayouts, minor_version, {}, &FrameLayout::minor_version));
    proven = reads_as_python_does();
  });
  if (!proven) frame_layout = nullptr;
  return proven;
}

PythonFrames::PythonFrames(const void* thread) {
  const FrameLayout* layout = frame_layout;
  if (thread == nullptr || layout == nullptr) return;
  next_frame_ = field(address_of(thread), layout->frame);
  if (layout->in_cframe >= 0) next_frame_ = field(next_frame_, layout->in_cframe);
}

bool PythonFrames::advance() {
  const FrameLayout* layout = frame_layout;
  for (std::size_t skipped = 0; layout != nullptr && next_frame_ != 0 && depth_ + skipped < kMaxPythonFrames;
       ++skipped) {
    const std::uintptr_t frame = std::exchange(next_frame_, field(next_frame_, layout->caller));
    frame_ = frame;
    code_ = field(frame, layout->code) & ~kTagBits;
    if (is_interpreters_own(frame, code_, *layout)) continue;
    offset_ = running_offset(frame, code_, *layout);
    ++depth_;
    return true;
  }
  return false;
}

std::uint64_t PythonFrames::key() const {
  const std::uint64_t place =
      std::uint64_t{field<unsigned>(code_, objects.first_line)} << 32U | static_cast<unsigned>(offset_);
  return mix(mix(code_ + std::rotl(string_key(field(code_, objects.function)), 32), place),
             string_key(field(code_, objects.file)));
}

bool PythonFrames::is_of_importer() const {
  constexpr std::string_view kStart = "<frozen importlib";
  const std::uintptr_t file = field(code_, objects.file);
  std::ptrdiff_t at = 0;
  return characters_in(file) >= std::ssize(kStart) &&
         std::ranges::all_of(kStart, [&](char one) { return character_at(file, at++) == static_cast<unsigned>(one); });
}

void PythonFrames::decode(PythonFrameText& into) const {
  copy_as_utf8(field(code_, objects.file), into.file);
  copy_as_utf8(field(code_, objects.function), into.function);
  into.line = std::max(objects.line_table != 0 ? line_in_table(code_, offset_) : frame_api.line_at(code_, offset_), 0);
}

bool has_usual_python_objects() { return frame_layout != nullptr && objects.type == sizeof(std::uintptr_t); }

std::string_view ascii_in(std::uintptr_t string) {
  constexpr int kState = 32;
  constexpr unsigned kCompactAscii = 0x60;
  if (!has_type(string, frame_api.string_type) || (field<unsigned>(string, kState) & kCompactAscii) != kCompactAscii)
    return {};
  return {reinterpret_cast<const char*>(bytes_at(string) + objects.characters),
          static_cast<std::size_t>(length_of(string))};
}

std::span<const std::uintptr_t> items_of(std::uintptr_t sequence) {
  constexpr int kTypeFlags = 168;
  constexpr int kTypeBase = 256;
  constexpr int kItemsInList = 24;
  constexpr std::uintptr_t kIsList = 1U << 25U;
  std::uintptr_t type = field(sequence, objects.type);
  const bool is_list = (field(type, kTypeFlags) & kIsList) != 0;
  while (field(field(type, kTypeBase), kTypeBase) != 0) type = field(type, kTypeBase);
  const std::uintptr_t items = is_list ? field(sequence, kItemsInList) : sequence + field(type, kTypeBasicSize);
  return {reinterpret_cast<const std::uintptr_t*>(bytes_at(items)), static_cast<std::size_t>(length_of(sequence))};
}

std::uintptr_t entry_named(std::uintptr_t dict, std::string_view key) {
  std::uintptr_t name = 0;
  std::uintptr_t value = 0;
  for (std::ptrdiff_t position = 0; dict != 0 && frame_api.next_entry(dict, &position, &name, &value) != 0;) {
    if (ascii_in(name) == key) return value;
  }
  return 0;
}

std::uintptr_t globals_of_module(std::uintptr_t module) {
  constexpr int kDictInModule = 16;
  return field(module, kDictInModule);
}

FrameVariables::FrameVariables(std::uintptr_t frame) : frame_(frame) {
  const FrameLayout& layout = *frame_layout;
  code_ = field(frame, layout.code) & ~kTagBits;
  if (!has_type(code_, frame_api.code_type)) return;
  // The tuples of names lie just before the file's: one from 3.11 on, and before that those of plain, free and cell
  // variables.
  if (layout.locals >= 0) {
    names_ = {field(code_, objects.file - 16)};
    values_ = frame + static_cast<std::uintptr_t>(layout.locals);
  } else {
    names_ = {field(code_, objects.file - 32), field(code_, objects.file - 16), field(code_, objects.file - 24)};
    values_ = frame + field(field(frame, objects.type), kTypeBasicSize) - sizeof frame;
  }
  for (const std::uintptr_t names : names_) count_ += names != 0 ? length_of(names) : 0;
}

FrameVariables FrameVariables::of_frame_object(std::uintptr_t object) {
  return FrameVariables(frames_are_objects() ? object : field(object, kFrameInFrameObject));
}

FrameVariables FrameVariables::of_generator(std::uintptr_t generator) {
  return FrameVariables(generator + static_cast<std::uintptr_t>(frame_layout.load()->in_generator));
}

std::uintptr_t FrameVariables::globals() const { return field(frame_, frame_layout.load()->globals); }

std::uintptr_t FrameVariables::file() const { return field(code_, objects.file); }

std::uintptr_t FrameVariables::function() const { return field(code_, objects.function); }

FrameVariables::Variable FrameVariables::at(std::ptrdiff_t position) const {
  const std::uintptr_t value = field(values_, 8 * position);
  const std::uintptr_t* names = names_.data();
  for (; position >= length_of(*names); ++names) position -= length_of(*names);
  return {field(*names, field<std::ptrdiff_t>(field(*names, objects.type), kTypeBasicSize) + 8 * position),
          (value & kTagBits) == kTagBits ? 0 : value & ~kTagBits, (value & kTagBits) == 0};
}

std::uintptr_t FrameVariables::on_stack(std::ptrdiff_t slot) const {
  return values_ == 0 ? 0 : field(values_, 8 * (count_ + slot));
}

bool frames_are_objects() { return frame_layout.load()->in_generator < 0; }

std::uint64_t python_stack_key(const void* thread) {
  std::uint64_t key = 0;
  const bool faulted = thread != nullptr && faults([&] {
                         for (PythonFrames frames(thread); frames.advance();) key = mix(key, frames.key()) | 1U;
                       });
  return faulted ? 0 : key;
}

}  // namespace memprobe::guard

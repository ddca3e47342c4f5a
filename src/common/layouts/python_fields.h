#pragma once

// Reads Python's strings and frames, for the preloaded library and the supervisor alike. `Memory` has a function
// `read<Value>(address)`. Nothing here allocates.

#include <algorithm>
#include <cstdint>
#include <span>

#include "common/layouts/python_layout.h"

namespace memprobe {

/// From 3.14 on, a frame's pointers have flags in these bits. With both, the word is a number.
inline constexpr std::uint64_t kStackTagBits = 3;

struct StringData {
  std::uint64_t characters;
  std::uint64_t length;
  unsigned width;  ///< of a character, in bytes
};

template <typename Memory>
class PythonFields {
 public:
  PythonFields(Memory& memory, const PythonLayout& layout) : memory_(memory), layout_(layout) {}

  template <typename Value = std::uint64_t>
  [[nodiscard]] Value field(std::uint64_t object, std::int64_t offset) const {
    return memory_.template read<Value>(object + static_cast<std::uint64_t>(offset));
  }

  [[nodiscard]] StringData string_data(std::uint64_t string) const {
    constexpr unsigned kWidthBits = 7;
    constexpr unsigned kCompact = 8;
    constexpr unsigned kAscii = 16;
    const auto state = field<std::uint32_t>(string, layout_.str_state);
    const unsigned form = state >> static_cast<unsigned>(layout_.str_kind_bit);
    const int data = (form & kAscii) != 0 ? layout_.str_ascii_data : layout_.str_compact_data;
    return {(form & kCompact) != 0 ? string + static_cast<unsigned>(data) : field(string, layout_.str_compact_data),
            field(string, layout_.ob_size), form & kWidthBits};
  }

  /// Each name in a program's source is, and a string from its input is not.
  [[nodiscard]] bool is_interned(std::uint64_t string) const {
    return field<std::uint32_t>(string, layout_.str_state) % (1U << static_cast<unsigned>(layout_.str_kind_bit)) != 0;
  }

  /// Writes as much of a string as fits, and a zero byte. Returns its length.
  std::size_t copy_as_utf8(const StringData& data, std::span<char> into) const {
    std::size_t used = 0;
    for (std::uint64_t at = 0; at < data.length && used + 4 < into.size(); ++at) {
      const std::uint32_t code = character_at(data, at);
      // A byte of a file's name that is not UTF-8 is kept as a lone surrogate.
      const bool is_byte = code < 0x80 || (code >= 0xdc80 && code <= 0xdcff);
      const unsigned more = is_byte ? 0 : (code < 0x800 ? 1 : (code < 0x10000 ? 2 : 3));
      into[used++] = static_cast<char>(is_byte ? code : 0xff80U >> more | code >> (6 * more));
      for (unsigned left = more; left-- > 0;) into[used++] = static_cast<char>(0x80U | (code >> (6 * left) & 0x3fU));
    }
    into[used] = 0;
    return used;
  }

  [[nodiscard]] std::uint32_t character_at(const StringData& data, std::uint64_t position) const {
    const std::uint64_t place = data.characters + position * data.width;
    if (data.width == 4) return field<std::uint32_t>(place, 0);
    return data.width == 2 ? field<std::uint16_t>(place, 0) : field<std::uint8_t>(place, 0);
  }

  [[nodiscard]] std::uint64_t innermost_frame(std::uint64_t thread) const {
    const std::uint64_t frame = field(thread, layout_.ts_frame);
    return layout_.cframe_frame == kNone ? frame : field(frame, layout_.cframe_frame);
  }

  [[nodiscard]] std::uint64_t code_of(std::uint64_t frame) const {
    return field(frame, layout_.f_code) & ~kStackTagBits;
  }

  /// From 3.12 on the interpreter has frames of its own where C calls Python, which have no code or a stand-in. From
  /// 3.13 on it has one where it calls `__init__`, whose code has one name for its file and its function.
  [[nodiscard]] bool is_interpreters_own(std::uint64_t frame) const {
    constexpr char kLastOwnerOfPythonCode = 2;
    if (layout_.minor_version < 12) return false;
    if (field<char>(frame, layout_.f_owner) > kLastOwnerOfPythonCode) return true;
    const std::uint64_t code = code_of(frame);
    return layout_.minor_version > 12 && field(code, layout_.co_filename) == field(code, layout_.co_name);
  }

  /// The offset of the running instruction in the frame's bytecode.
  [[nodiscard]] int running_offset(std::uint64_t frame) const {
    if (layout_.frames_are_objects())
      return static_cast<int>(field<unsigned>(frame, layout_.f_instruction) * (layout_.minor_version == 10 ? 2U : 1U));
    const std::uint64_t code = code_of(frame);
    // Without a GIL, each thread has a copy of the bytecode. An array lists them after their number.
    const std::uint64_t bytecode =
        layout_.co_tlbc == kNone
            ? code + static_cast<unsigned>(layout_.co_code_adaptive)
            : field(field(code, layout_.co_tlbc), 8 + 8 * std::int64_t{field<int>(frame, layout_.f_tlbc_index)});
    return static_cast<int>(field(frame, layout_.f_instruction) - bytecode);
  }

 private:
  Memory& memory_;
  const PythonLayout& layout_;
};

}  // namespace memprobe

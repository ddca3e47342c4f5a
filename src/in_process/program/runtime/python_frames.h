#pragma once

// Reads the frames of a Python thread out of the interpreter's memory. That needs neither the GIL nor a lock, allocates
// nothing and is signal-safe. But another thread's frames may change meanwhile, so read them inside `faults`.

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "memprobe/program.h"

namespace memprobe::guard {

/// Learns where this interpreter keeps things, and says whether it then reads the running frame as Python does. Until
/// it has, no thread has frames. It needs the GIL.
bool learn_python_frames();

struct PythonFrameText {
  FixedText<4096> file;
  FixedText<512> function;
  std::int32_t line;
};

/// Goes through at most `kMaxPythonFrames`, from the innermost outward.
class PythonFrames {
 public:
  /// Takes a PyThreadState, or null.
  explicit PythonFrames(const void* thread);

  /// Moves to the first frame or the next, and says whether there is one.
  bool advance();
  /// Stands for the frame's code and its place in that, and is far quicker than `decode`.
  [[nodiscard]] std::uint64_t key() const;
  /// Quicker still, but later code may have the same.
  [[nodiscard]] std::uint64_t place() const { return code_ ^ static_cast<std::uint64_t>(offset_) << 48U; }
  [[nodiscard]] bool is_of_importer() const;
  void decode(PythonFrameText& into) const;
  [[nodiscard]] std::uintptr_t address() const { return frame_; }
  [[nodiscard]] int offset() const { return offset_; }

 private:
  std::uintptr_t frame_ = 0;
  std::uintptr_t next_frame_ = 0;
  std::uintptr_t code_ = 0;
  int offset_ = 0;  ///< of the running instruction, in bytes
  std::size_t depth_ = 0;
};

/// The keys of all a thread's frames in one, or 0 if it has none or they cannot be read.
std::uint64_t python_stack_key(const void* thread);

/// Anything but a string gives no text.
void copy_as_utf8(std::uintptr_t string, std::span<char> into);

/// 0 for anything but a string.
std::ptrdiff_t characters_in(std::uintptr_t string);
std::uint32_t character_at(std::uintptr_t string, std::ptrdiff_t position);

/// False for a free-threaded or a debugging Python. The rest needs this, and without the GIL may read what is changing.
bool has_usual_python_objects();
/// They are up to 3.10.
bool frames_are_objects();

/// Empty for any other object.
std::string_view ascii_in(std::uintptr_t string);
/// Of a list or a tuple.
std::span<const std::uintptr_t> items_of(std::uintptr_t sequence);
/// 0 if there is no dict, or it has no such key.
std::uintptr_t entry_named(std::uintptr_t dict, std::string_view key);
std::uintptr_t globals_of_module(std::uintptr_t module);

/// Python's own `f_locals` would make a dict, which keeps the values alive.
class FrameVariables {
 public:
  struct Variable {
    std::uintptr_t name;
    std::uintptr_t value;  ///< may be 0
    bool is_counted;       ///< among the references to the value
  };

  explicit FrameVariables(std::uintptr_t frame);
  static FrameVariables of_frame_object(std::uintptr_t object);
  /// For where frames are no objects.
  static FrameVariables of_generator(std::uintptr_t generator);

  [[nodiscard]] std::uintptr_t code() const { return code_; }
  [[nodiscard]] std::uintptr_t globals() const;
  [[nodiscard]] std::uintptr_t file() const;
  [[nodiscard]] std::uintptr_t function() const;
  [[nodiscard]] std::ptrdiff_t size() const { return count_; }
  [[nodiscard]] Variable at(std::ptrdiff_t position) const;
  /// It may be one that was used long ago.
  [[nodiscard]] std::uintptr_t on_stack(std::ptrdiff_t slot) const;

 private:
  std::uintptr_t frame_;
  std::uintptr_t code_ = 0;
  std::uintptr_t values_ = 0;
  std::array<std::uintptr_t, 3> names_{};
  std::ptrdiff_t count_ = 0;
};

}  // namespace memprobe::guard

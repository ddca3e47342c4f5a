#pragma once

// Reads the frames of a Python thread out of the interpreter's memory. That needs neither the GIL nor a lock, allocates
// nothing and is signal-safe. But another thread's frames may change meanwhile, so read them inside `faults`.

#include <span>
#include <string_view>

#include "memprobe/program.h"

namespace memprobe::guard {

/// Says whether the running frame is read as Python reads it. Until then, no thread has frames. It needs the GIL.
bool learn_python_frames(const PythonPlace& place);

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
  [[nodiscard]] bool file_starts_with(std::string_view start) const { return file_has(start, false); }
  [[nodiscard]] bool file_ends_with(std::string_view end) const { return file_has(end, true); }
  void decode(PythonFrameText& into) const;
  /// The `nn.Module` that the frame calls, if it is that of `Module.__call__`; else 0.
  [[nodiscard]] std::uintptr_t called_module() const;

 private:
  [[nodiscard]] bool file_has(std::string_view part, bool at_end) const;

  std::uintptr_t next_frame_ = 0;
  std::uintptr_t frame_ = 0;
  std::uintptr_t code_ = 0;
  int offset_ = 0;  ///< of the running instruction, in bytes
  std::size_t depth_ = 0;
};

struct RunningModule {
  std::uint64_t object = 0;
  std::uint64_t type = 0;
  std::size_t depth = 0;  ///< of its frame, from the outermost on
};

RunningModule innermost_module(const void* thread);
/// Copies as much as fits, with a zero byte.
void copy_name_of_type(std::uint64_t type, std::span<char> into);

/// The keys of all a thread's frames in one, or 0 if it has none or they cannot be read.
std::uint64_t python_stack_key(const void* thread);

}  // namespace memprobe::guard

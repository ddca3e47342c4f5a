#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "memprobe/growth_rule.h"
#include "memprobe/holder.h"

namespace memprobe {

enum class Status { pass, fail, rejected, skip, error };

enum class FindingKind {
  misaligned,
  out_of_bounds_read,
  out_of_bounds_write,
  use_after_free,
  invalid_free,
  uninitialized,
  input_modified,
  wrong_result,
  leak,
  not_pinned,
  structure_changed,
  race,
  device_error,
  crash,
  hang,
  fragmentation,
  unexpected,
  copy_on_write,
  over_budget,
  peak_growth,
  out_of_memory,
};

/// How well-formed the input of a case is known to be, the best first.
enum class InputClass {
  given,       ///< the user's call, or a recorded one
  equivalent,  ///< the same values as a call that passed, in another layout or through `out=`
  arbitrary,
};

struct Frame {
  std::string function;
  std::string module;
  std::string file;  ///< empty without debug information
  int line = 0;
  std::string source;        ///< the text of a Python line
  std::string cxx_name;      ///< of a Rust function: how it reads as C++, which is its name in a baseline of 0.2.0
  std::uint32_t cell = 0;    ///< its number, if the file is a notebook's cell
  bool is_own = false;       ///< its file is installed, and still counts as the user's
  bool is_compiled = false;  ///< it did not run; the frame within it is what `torch.compile` made of it

  bool operator==(const Frame&) const = default;
};

using Stack = std::vector<Frame>;

/// What a tensor or an array consists of.
struct Elements {
  std::string dtype;  ///< empty where that is not known
  std::vector<std::int64_t> shape;
};

enum class BufferRole { other, input, output };

struct Buffer {
  std::string name;
  std::optional<std::uint64_t> size_bytes;
  std::optional<std::int64_t> offset_bytes;  ///< from the buffer's start; negative before it
  // The rest only serves the wording of a message.
  BufferRole role = BufferRole::other;
  std::uint64_t element_bytes = 0;  ///< 0 when unknown
  int step = -1;                    ///< of a chain, when the buffer belongs to another step than the fault
};

/// Where in a whole program a fault happened.
struct ProgramPlace {
  Stack python_stack;
  Stack python_allocated_at;
  Stack python_freed_at;
  int pid = 0;  ///< 0 for a fault on a GPU, as the sanitizer does not say
  std::string rank;
  std::vector<std::string> tests;  ///< the pytest tests that showed it, the first one first
  std::optional<Frame> caller;     ///< the user's innermost native frame, where the finding's stack ends before that
  std::string test_command;        ///< that runs the first of the tests alone
  std::string variable;            ///< that leads to the tensor or the array of the fault
  Elements elements;               ///< of that
};

struct Finding {
  FindingKind kind = FindingKind::crash;
  std::string message;
  std::optional<Buffer> buffer;
  Stack stack;
  Stack allocated_at;
  Stack freed_at;
  int step = -1;              ///< of a chain, when that is known
  std::string operator_name;  ///< that was running, in a chain or a program
  std::string advice;         ///< the end of the message, where other findings may share it
  std::uint64_t count = 1;    ///< how many cases of a sweep showed it, or how often a program did
  std::optional<ProgramPlace> program;
  std::optional<Holder> holder;       ///< of a program's leak, or of a peak's site
  std::optional<GrowthBasis> growth;  ///< of a program's leak or fragmentation
  std::string reproduce;              ///< of a program's finding: an `op` command that shows it too
  std::string wrong_values;           ///< as in Mismatch; each sort of values has a kernel of its own
};

}  // namespace memprobe

#pragma once

#include <map>
#include <optional>
#include <set>
#include <string_view>
#include <tuple>

#include "common/base/text.h"
#include "memprobe/finding.h"
#include "memprobe/memory_span.h"
#include "supervisor/process/installation.h"

namespace memprobe {

/// The Python stack says the same as the interpreter's frames, and better.
void cut_at_interpreter(Stack& stack);

/// Empty when the process has ended.
fs::path working_folder_of(pid_t pid);

/// Takes the next Python stack out of a message, unless that is cut off.
std::optional<Stack> read_python_stack(std::string_view& message);

/// Keeps each of a job's Python stacks once, as a frame and the stack of its caller. The empty one has the number 0.
class PythonStacks {
 public:
  std::uint32_t number_of(const Stack& stack);
  [[nodiscard]] Stack stack_of(std::uint32_t number) const;

 private:
  using Line = std::tuple<std::string, std::string, int>;
  using Node = std::pair<const Line*, std::uint32_t>;

  std::set<Line> lines_;
  std::map<Node, std::uint32_t> numbers_;
  std::vector<Node> nodes_{{}};
  // A cell that is run again is the same code under a new number.
  std::map<const Line*, std::string> sources_;
  std::map<std::string, std::uint32_t> cells_;
};

/// Adds the text of the user's own lines, and leaves out memprobe's frames.
Stack with_source(Stack stack, const fs::path& folder);

/// Does so for many stacks, and for the innermost line whoever's it is. It reads each file once.
class SourceFiles {
 public:
  Stack with_source(Stack stack, const fs::path& folder);

 private:
  std::map<fs::path, Words> lines_;
};

}  // namespace memprobe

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
#include "supervisor/program/looks/job_sources.h"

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
  explicit PythonStacks(JobSources& job_sources) : sources(job_sources) {}

  std::uint32_t number_of(const Stack& stack);
  [[nodiscard]] Stack stack_of(std::uint32_t number) const { return sources.marked(as_sent(number)); }
  [[nodiscard]] Stack with_source(std::uint32_t number, const fs::path& folder) const {
    return sources.with_source(as_sent(number), folder);
  }

  JobSources& sources;

 private:
  using Line = std::tuple<std::string, std::string, int>;
  using Node = std::pair<const Line*, std::uint32_t>;

  [[nodiscard]] Stack as_sent(std::uint32_t number) const;

  std::set<Line> lines_;
  std::map<Node, std::uint32_t> numbers_;
  std::vector<Node> nodes_{{}};
};

}  // namespace memprobe

#pragma once

#include <set>
#include <string>
#include <vector>

#include "supervisor/cli/options.h"
#include "supervisor/engine/session.h"

namespace memprobe {

/// Hands the lines of `hunt --from` to the probe, and adds their libraries to the settings. Throws UsageError.
void read_given_calls(Invocation& hunt);

/// The lines that `check` runs: its plans, or the built-in suite.
class Checklist {
 public:
  /// Throws a UsageError that names the file and line of the first bad one.
  explicit Checklist(const Invocation& check);

  /// One for each `--only` pattern that matches no case.
  [[nodiscard]] Words warnings() const;

  [[nodiscard]] std::string as_plan() const;
  /// Plans every line first, so that a bad one stops the run before it starts.
  [[nodiscard]] Report run(const Observer& observer) const;

 private:
  struct Line {
    std::string place;  ///< `FILE:LINE`
    Words words;
    Invocation invocation;
  };

  void add_plan(const std::string& name, const std::string& bytes);
  /// Throws a UsageError when the line takes the total over the limit.
  static void add_to_total(std::size_t count, const Line& line, std::size_t& total);
  [[nodiscard]] Planner planner_of(const Line& line) const;
  [[nodiscard]] Words unmatched_patterns() const;

  const Invocation& check_;
  std::vector<Line> lines_;
  std::size_t listed_cases_ = 0;
  mutable std::set<std::string> matched_patterns_;
};

}  // namespace memprobe

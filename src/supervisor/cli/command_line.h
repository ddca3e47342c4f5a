#pragma once

#include <string>
#include <variant>

#include "supervisor/cli/options.h"

namespace memprobe {

/// The answer to `--help` or `--version`.
struct Reply {
  std::string text;
};

/// `words` leaves out the program's name. Throws UsageError.
std::variant<Invocation, Reply> parse_command_line(const Words& words);
/// The same for a line of a plan. That gets all the common options of `check`, so it may have some that do nothing.
std::variant<Invocation, Reply> parse_plan_line(const Words& words);

}  // namespace memprobe

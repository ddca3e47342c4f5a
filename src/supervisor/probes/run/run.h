#pragma once

#include "supervisor/probes/subcommand.h"
#include "supervisor/verdict/case.h"
#include "supervisor/verdict/observation.h"

namespace memprobe {

struct RunOptions {
  Words command;
  ProgramOptions guard;
  std::string guard_option;  ///< one that was given, of those that `--leaks` has no use for
  std::optional<std::int64_t> tolerance_bytes;
  std::optional<std::int64_t> budget_bytes;
  std::optional<std::int64_t> job_budget_bytes;
  std::optional<double> every_seconds;
  Words own_packages;
  bool for_pytest = false;
};

Subcommand run_command(RunOptions& options);

/// The title, the id and the command of a program's case, without its secrets.
CaseLabel label_of_command(const Words& command);

/// One case: the user's command.
std::vector<Case> plan_run(const RunOptions& options, const Catalog& catalog, const Settings& settings);

/// Fails on a fault in any process of the program. Passes only if it exited with 0, and a process was watched.
void judge_run(const Work& work, const Observation& observation, Result& result);

}  // namespace memprobe

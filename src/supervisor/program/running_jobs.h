#pragma once

// Finds a job that runs under another memprobe, and asks that for its report.

#include <sys/types.h>

#include <optional>
#include <string>

namespace memprobe {

struct JobAnswer {
  int exit_code = 0;
  std::string report;
};

/// Asks the job that the process belongs to. Without a pid that is this process's own job, or else the user's only one.
/// Throws UsageError and CannotCheck.
JobAnswer ask_running_job(std::optional<pid_t> pid, std::uint32_t format);

}  // namespace memprobe

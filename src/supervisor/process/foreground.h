#pragma once

#include <optional>
#include <vector>

#include "supervisor/process/process.h"

namespace memprobe {

/// The user's program, which the keeper starts as a shell would: with its streams, terminal, process group and signal
/// dispositions. From then on memprobe outlives Ctrl-C and its like, and passes on the signals that were sent to it
/// alone.
class ForegroundProcess {
 public:
  /// The command's descriptors, grace, addresses and user do not count. The program needs `folder` for as long as it
  /// runs. Throws CannotCheck.
  ForegroundProcess(const Command& command, const std::string& folder);

  [[nodiscard]] pid_t pid() const { return pid_; }
  /// Readable when `exit_status` may have changed.
  [[nodiscard]] int signal_fd() const;
  /// The wait status, or none while the program runs.
  [[nodiscard]] std::optional<int> exit_status() const;
  /// Where the command is only a tool that starts the program.
  void pass_signals_to(pid_t program);
  /// The last signal that memprobe was sent, or 0.
  [[nodiscard]] int signal_from_outside() const;
  /// When memprobe got SIGTERM or SIGINT, if that was a moment ago.
  [[nodiscard]] std::optional<Clock::time_point> told_to_stop_at() const;

 private:
  pid_t pid_ = 0;
};

/// The ancestor of all that memprobe has started, and which adopts their orphans.
pid_t root_of_job();

/// The living processes below that one, without a keeper's supervisor and the children of that.
std::vector<pid_t> descendants_of(pid_t ancestor);

/// Opens a process's /proc/PID/mem. Under Yama's scope 1 only an ancestor may, so it asks the keeper too.
UniqueFd open_memory_of(pid_t pid);

}  // namespace memprobe

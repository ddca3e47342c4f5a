#pragma once

#include <optional>
#include <vector>

#include "supervisor/process/process.h"

namespace memprobe {

/// Notes which signals this process was started with ignored or blocked, before it changes that.
void remember_inherited_signals();

/// The user's program, started as a shell would start it: with this process's streams, terminal, process group and
/// signal dispositions. From then on this process outlives Ctrl-C and its like, and passes on the signals that were
/// sent to it alone. It adopts the program's orphans, so it must have no other children.
class ForegroundProcess {
 public:
  /// Of the command, only the arguments, the environment, `output_to_stderr` and `has_stdin` count. Throws CannotCheck.
  explicit ForegroundProcess(const Command& command);
  ForegroundProcess(const ForegroundProcess&) = delete;
  ForegroundProcess& operator=(const ForegroundProcess&) = delete;
  ~ForegroundProcess();

  [[nodiscard]] pid_t pid() const { return pid_; }
  /// Readable when `exit_status` has something to do.
  [[nodiscard]] int signal_fd() const { return signals_.get(); }
  /// Reaps children and passes signals on. Gives the wait status, or none while the program runs.
  std::optional<int> exit_status();
  /// Where the command is only a tool that starts the program.
  void pass_signals_to(pid_t program) { program_ = program; }
  /// The last signal that this process was sent, or 0.
  [[nodiscard]] int signal_from_outside() const { return signal_from_outside_; }

 private:
  void start_witness();
  void end_witness();
  [[nodiscard]] bool was_sent_to_the_group(int number) const;

  pid_t pid_ = 0;
  pid_t program_ = 0;
  /// An idle process in the same group. A signal that reaches it too has reached the program already.
  pid_t witness_ = 0;
  UniqueFd witness_socket_;
  UniqueFd signals_;
  std::optional<int> wait_status_;
  int signal_from_outside_ = 0;
};

/// The living processes below this one.
std::vector<pid_t> descendants_of(pid_t ancestor);

}  // namespace memprobe

#pragma once

// The one place that starts, waits for and ends child processes.

#include <sys/types.h>

#include <chrono>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/base/files.h"
#include "common/base/text.h"
#include "supervisor/process/sandbox.h"

namespace memprobe {

using Clock = std::chrono::steady_clock;

Clock::time_point seconds_from_now(double seconds);
double seconds_since(Clock::time_point start);

/// What something that is under way waits for: one of the descriptors to be readable, or the deadline.
struct Wakeup {
  std::vector<int> fds;  ///< negative ones are passed over
  Clock::time_point deadline = Clock::time_point::max();

  void add(const Wakeup& other);
};

/// The supervisor's only poll. It may return early. Throws Interrupted.
void wait_for(const Wakeup& wakeup);
bool is_readable(int fd);

/// Waits for something that has a `wakeup()`, and an `advance()` that returns a value once it is done.
template <typename Activity>
auto wait_until_done(Activity& activity) {
  for (;; wait_for(activity.wakeup())) {
    if (auto result = activity.advance()) return *std::move(result);
  }
}

struct Command {
  Words arguments;
  std::map<std::string, std::string> environment;  ///< on top of memprobe's own; an empty value unsets
  std::vector<int> descriptors;                    ///< they become 3, 4 and so on
  bool output_to_stderr = false;                   ///< otherwise the end of its output is kept
  double grace_seconds = 0;                        ///< between SIGTERM and SIGKILL, for one that tidies up
  bool fixed_addresses = false;                    ///< old ASan runtimes cannot cope with the widest random layouts
  std::optional<std::pair<uid_t, gid_t>> user;     ///< to run as, for root
  bool has_stdin = true;                           ///< in the foreground, where it would otherwise share memprobe's
  // Also only in the foreground.
  std::string output_file;  ///< for both of its streams
  Sandbox sandbox;
};

/// A child in a process group of its own. Destroying it ends and reaps the whole group. The kernel ends the child when
/// the supervisor dies.
class Process {
 public:
  /// Throws CannotCheck when the program cannot be started.
  explicit Process(const Command& command);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  [[nodiscard]] pid_t pid() const { return pid_; }

  /// Readable when the child has printed something. It blocks unless `read_output` drains that.
  [[nodiscard]] int output_fd() const { return output_.get(); }
  /// Says whether there was anything to read.
  bool read_output();

  /// The wait status, or none while it runs.
  std::optional<int> exit_status();
  /// The wait status, or none at the deadline. Throws Interrupted.
  std::optional<int> wait_exit(Clock::time_point deadline);

  /// Kills the group, and returns the child's wait status: its own, if it was ending already.
  int end();
  /// The end of what it printed since the previous call.
  std::string take_output();

 private:
  bool reap(int flags);

  pid_t pid_ = 0;
  double grace_seconds_;
  std::optional<int> wait_status_;
  UniqueFd output_;
  std::string output_tail_;
};

struct Finished {
  bool succeeded = false;
  std::optional<int> wait_status;  ///< none when it passed the timeout
  std::string answer;              ///< what it wrote to descriptor 3; the command's own follow that
  std::string output;
};

/// Runs a command to its end. One that is still running at the timeout has not succeeded.
Finished run_to_end(Command command, double timeout_seconds);

/// The path of a program that a shell would run for `name`.
std::optional<std::string> find_program(const std::string& name);

}  // namespace memprobe

#pragma once

// The process that the user started stays the parent of the job, and does next to nothing: it starts the job, passes
// signals on and reaps. A child of it supervises. So a SIGKILL of the first ends the job, as schedulers expect, and a
// crash of the second does not.

#include <atomic>
#include <csignal>

#include "common/protocol/channel.h"
#include "common/protocol/packing.h"
#include "supervisor/process/process.h"

namespace memprobe {

/// Notes which signals this process was started with ignored or blocked, before it changes that.
void remember_inherited_signals();

/// Forks, and returns only in the child. Throws CannotCheck.
void split_off_supervisor();

/// A job that goes on for longer than this after a signal, as a notebook does after an interrupt, has not stopped for
/// it.
inline constexpr double kMostSecondsToStop = 30;

/// The keeper writes it, in memory that the two share.
struct JobState {
  std::atomic<int> wait_status = -1;
  std::atomic<int> signal_from_outside = 0;
  std::atomic<Clock::time_point> told_to_stop_at;  ///< by the first of the latest signals that mean that
  std::atomic<pid_t> witness = 0;                  ///< of signals, which is no part of the job
  std::atomic<pid_t> signalled = 0;                ///< the supervisor's choice, in place of the command's own process
};

/// The supervisor's end.
struct KeeperLink {
  pid_t pid = 0;
  Channel requests;
  UniqueFd news;  ///< an eventfd, for a change of the state
  JobState* state = nullptr;
};

/// Null in a process that has no keeper.
KeeperLink* keeper();

/// Blocks the signals that the keeper passes on, and returns them.
sigset_t block_passed_signals();

/// The answer is a StartedJob.
struct StartJob {
  Words arguments;
  std::map<std::string, std::string> environment;
  bool output_to_stderr = false;
  bool has_stdin = true;
  std::string folder;  ///< to be removed if the supervisor dies
  std::string output_file;
  Sandbox sandbox;
};
MEMPROBE_MEMBERS(StartJob, arguments, environment, output_to_stderr, has_stdin, folder, output_file, sandbox)

struct StartedJob {
  pid_t pid = 0;  ///< or an errno value with a minus sign
  std::string why_no_sandbox;
};
MEMPROBE_MEMBERS(StartedJob, pid, why_no_sandbox)

/// The answer is a descriptor of its /proc/PID/mem, or a byte without one.
struct OpenMemory {
  pid_t pid = 0;
};
MEMPROBE_MEMBERS(OpenMemory, pid)

using KeeperRequest = std::variant<StartJob, OpenMemory>;

}  // namespace memprobe

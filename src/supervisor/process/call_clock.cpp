#include "supervisor/process/call_clock.h"

#include <algorithm>
#include <filesystem>

namespace memprobe {
namespace {

/// After a longer gap the supervisor was held up itself, and cannot know what the process did off the CPU.
constexpr double kLongestTickSeconds = 5 * CallClock::kTickSeconds;

struct ThreadStates {
  unsigned runnable = 0;
  unsigned held = 0;  ///< stopped, or waiting for the disk
};

ThreadStates thread_states(pid_t pid) {
  ThreadStates states;
  std::error_code error;
  std::filesystem::directory_iterator thread("/proc/" + std::to_string(pid) + "/task", error);
  for (; !error && thread != std::filesystem::directory_iterator(); thread.increment(error)) {
    const std::string stat = read_file(thread->path() / "stat").value_or("");
    const auto name_end = stat.rfind(") ");
    const char state = name_end == std::string::npos ? 'S' : stat[name_end + 2];
    states.runnable += state == 'R' ? 1 : 0;
    states.held += state == 'T' || state == 't' || state == 'D' ? 1 : 0;
  }
  return states;
}

}  // namespace

CallClock::CallClock(pid_t pid) : pid_(pid) {
  if (clockid_t clock = 0; clock_getcpuclockid(pid, &clock) == 0) cpu_clock_ = clock;
  restart();
}

void CallClock::restart() {
  last_tick_ = Clock::now();
  last_cpu_seconds_ = cpu_seconds();
  seconds_ = withheld_seconds_ = 0;
}

/// Where the kernel does not tell, all time counts as the CPU's.
double CallClock::cpu_seconds() const {
  timespec used{};
  if (!cpu_clock_ || clock_gettime(*cpu_clock_, &used) != 0)
    return std::chrono::duration<double>(Clock::now().time_since_epoch()).count();
  return static_cast<double>(used.tv_sec) + static_cast<double>(used.tv_nsec) * 1e-9;
}

void CallClock::tick() {
  const double passed = seconds_since(std::exchange(last_tick_, Clock::now()));
  const double cpu_before = std::exchange(last_cpu_seconds_, cpu_seconds());
  const double watched = std::min(passed, kLongestTickSeconds);
  const ThreadStates threads = thread_states(pid_);
  // Threads that spin while they wait for a starved one use the CPU too, so each of them counts for its share only.
  double used = (last_cpu_seconds_ - cpu_before) / std::clamp(threads.runnable, 1U, usable_cores());
  if (threads.runnable + threads.held == 0) used = std::max(used, watched);
  used = std::clamp(used, 0.0, passed);
  seconds_ += used;
  withheld_seconds_ += std::max(watched - used, 0.0);
}

}  // namespace memprobe

#pragma once

#include <sys/types.h>

#include <ctime>

#include "supervisor/process/process.h"

namespace memprobe {

/// Counts the time that a process has had for its work: on a CPU, or asleep by its own choice. Time in which it was
/// stopped, queued for a CPU or held up by the disk is counted apart, so that a busy machine does not look like a hang.
class CallClock {
 public:
  static constexpr double kTickSeconds = 0.02;

  explicit CallClock(pid_t pid);

  void restart();
  /// Adds the time since the last tick to one of the two counts.
  void tick();

  [[nodiscard]] double seconds() const { return seconds_; }
  [[nodiscard]] double withheld_seconds() const { return withheld_seconds_; }

 private:
  [[nodiscard]] double cpu_seconds() const;

  pid_t pid_;
  std::optional<clockid_t> cpu_clock_;
  Clock::time_point last_tick_;
  double last_cpu_seconds_ = 0;
  double seconds_ = 0;
  double withheld_seconds_ = 0;
};

}  // namespace memprobe

#pragma once

#include <cstdint>

#include "in_process/program/runtime/process.h"

namespace memprobe::guard {

/// Keeps a task to 1% of the time. It may take more until it has used up its credit,
/// so that a short run has enough points. The caller locks.
class TimeShare {
 public:
  constexpr explicit TimeShare(std::int64_t credit_milliseconds) : credit_(credit_milliseconds * 1'000'000) {}

  /// The cost is by the thread's own clock unless the task waits, or a busy machine would let it run only once.
  template <typename Task>
  void run_if_due(Task task, clockid_t clock = CLOCK_THREAD_CPUTIME_ID) {
    const std::int64_t began = now_nanoseconds();
    if (began < due_) return;
    const std::int64_t used = now_nanoseconds(clock);
    task();
    const std::int64_t cost = now_nanoseconds(clock) - used;
    credit_ -= cost;
    due_ = began + cost * (credit_ > 0 ? 3 : 100);
  }

 private:
  std::int64_t credit_;
  std::int64_t due_ = 0;
};

}  // namespace memprobe::guard

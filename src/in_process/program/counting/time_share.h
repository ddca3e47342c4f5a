#pragma once

#include "in_process/program/runtime/process.h"

namespace memprobe::guard {

/// Keeps a task to 1% of the time. It may take more until it has used up its credit, so that a short run has enough
/// points. The caller locks.
template <std::int64_t kCreditMilliseconds>
class TimeShare {
 public:
  template <typename Task>
  void run_if_due(Task task) {
    run_if_due(false, task);
  }

  /// What `is_urgent` has a second of its own. The cost is by the thread's own clock, or a busy machine would let it
  /// run only once.
  template <typename Task>
  void run_if_due(bool is_urgent, Task task) {
    const std::int64_t began = now_nanoseconds();
    const bool is_due = began >= due_;
    if (!is_due && !(is_urgent && spent_on_urgent_ < kNanosecondsPerSecond)) return;
    const std::int64_t used = now_nanoseconds(CLOCK_THREAD_CPUTIME_ID);
    task();
    const std::int64_t cost = now_nanoseconds(CLOCK_THREAD_CPUTIME_ID) - used;
    (is_due ? spent_ : spent_on_urgent_) += cost;
    if (is_due) due_ = began + cost * (spent_ < kCreditMilliseconds * 1'000'000 ? 3 : 100);
  }

 private:
  std::int64_t spent_ = 0;
  std::int64_t spent_on_urgent_ = 0;
  std::int64_t due_ = 0;
};

}  // namespace memprobe::guard

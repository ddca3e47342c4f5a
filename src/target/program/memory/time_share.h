#pragma once

#include <cstdint>

#include "target/program/runtime/process.h"

namespace memprobe::guard {

/// Keeps a task that asks the kernel about pages to 1% of the time. It may take more until it has used up its credit,
/// so that a short run has enough points. The caller locks.
class TimeShare {
 public:
  constexpr explicit TimeShare(std::int64_t credit_milliseconds) : credit_(credit_milliseconds * 1'000'000) {}

  template <typename Task>
  void run_if_due(Task task) {
    const std::int64_t began = now_nanoseconds();
    if (began < due_) return;
    // By the thread's own clock, or a busy machine would let it run only once.
    const std::int64_t used = now_nanoseconds(CLOCK_THREAD_CPUTIME_ID);
    task();
    const std::int64_t cost = now_nanoseconds(CLOCK_THREAD_CPUTIME_ID) - used;
    credit_ -= cost;
    due_ = began + cost * (credit_ > 0 ? 3 : 100);
  }

 private:
  std::int64_t credit_;
  std::int64_t due_ = 0;
};

}  // namespace memprobe::guard

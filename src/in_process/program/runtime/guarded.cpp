#include "in_process/program/runtime/guarded.h"

#include "in_process/program/runtime/process.h"

namespace memprobe::guard {

/// It counts short waits, so that time in which the whole job was stopped does not use up its patience.
bool BoundedMutex::wait() {
  constexpr std::int64_t kSliceNanoseconds = 100'000'000;
  constexpr int kSlices = 100;
  for (int slice = 0; slice < kSlices && !is_stuck_; ++slice) {
    const std::int64_t end = now_nanoseconds(CLOCK_REALTIME) + kSliceNanoseconds;
    const timespec deadline{.tv_sec = end / kNanosecondsPerSecond, .tv_nsec = end % kNanosecondsPerSecond};
    if (pthread_mutex_timedlock(&mutex_, &deadline) == 0) return true;
  }
  is_stuck_ = true;
  return false;
}

}  // namespace memprobe::guard

#include "in_process/program/memory/idleness.h"

#include "in_process/program/memory/history.h"
#include "in_process/program/memory/steps.h"
#include "in_process/program/runtime/process.h"

namespace memprobe::guard {

bool is_waiting_for_work() {
  constexpr std::int64_t kNanosecondsBetweenLooks = 1'000'000'000;
  constexpr std::int64_t kTimePerBusyTime = 20;
  /// What grows even while nothing is asked of it is evidence.
  constexpr std::int64_t kMostIdleRiseBytes = 64 << 10;
  static constinit struct {
    std::int64_t nanoseconds;
    std::int64_t busy_nanoseconds;
    std::int64_t tensors;
    std::int64_t bytes;  ///< live when it was last at work
    bool was_idle;
  } last{};
  const bool made_tensors = tensors_so_far() != last.tensors;
  const std::int64_t now = now_nanoseconds();
  if (now - last.nanoseconds < kNanosecondsBetweenLooks) return last.was_idle && !made_tensors;
  const std::int64_t busy = now_nanoseconds(CLOCK_PROCESS_CPUTIME_ID);
  const bool is_idle = !made_tensors && last.tensors != 0 && touched_live_bytes() - last.bytes < kMostIdleRiseBytes &&
                       kTimePerBusyTime * (busy - last.busy_nanoseconds) < now - last.nanoseconds;
  last = {now, busy, tensors_so_far(), is_idle ? last.bytes : touched_live_bytes(), is_idle};
  return is_idle;
}

}  // namespace memprobe::guard

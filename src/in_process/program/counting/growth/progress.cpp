#include "in_process/program/counting/growth/progress.h"

#include "in_process/program/counting/growth/activity.h"
#include "in_process/program/counting/growth/spans.h"
#include "in_process/program/counting/growth/steps.h"
#include "in_process/program/counting/test_memory.h"
#include "in_process/program/python/interpreter.h"
#include "in_process/program/python/stacks.h"
#include "in_process/program/runtime/sites.h"

namespace memprobe::guard {
namespace {

/// In start-up code, a thread looks at its stack ever more rarely, down to once in this many allocations.
constexpr std::uint64_t kMostSkippedInStartUp = 1024;
/// Within one long call from Python, such as TorchScript's first, only the native stack tells whether work repeats.
constexpr std::uint64_t kTicksOfLongCall = 4;

/// Whether a process that has worked on tensors now only waits, as a server does between requests. Its timers allocate
/// a little, and days of that would make an earlier leak look as if it had levelled off.
bool is_waiting_for_work(Idleness& last) {
  constexpr std::int64_t kTimePerBusyTime = 20;
  /// What grows even while nothing is asked of it is evidence.
  constexpr std::int64_t kMostIdleRiseBytes = 64 << 10;
  const bool made_tensors = tensors_so_far() != last.tensors;
  const std::int64_t now = now_nanoseconds();
  if (now - last.nanoseconds < kNanosecondsPerSecond) return last.was_idle && !made_tensors;
  const std::int64_t busy = now_nanoseconds(CLOCK_PROCESS_CPUTIME_ID);
  const std::int64_t live_bytes = live_bytes_in(kHostSpace);
  const bool is_idle = !made_tensors && last.tensors != 0 && live_bytes - last.bytes < kMostIdleRiseBytes &&
                       kTimePerBusyTime * (busy - last.busy_nanoseconds) < now - last.nanoseconds;
  last = {now, busy, tensors_so_far(), is_idle ? last.bytes : live_bytes, is_idle};
  return is_idle;
}

void tick_at_work(Counts& counts, std::uint64_t work, bool tensor) {
  ThreadCounts& own = this_thread;
  if (tensor && own.activity == Activity::working) forget_finished_constructor(counts);
  const bool is_progress = levels.has_begun && (tensor || !is_waiting_for_work(counts.idleness));
  while (own.until_tick <= 0) {
    if (is_progress) add_progress(counts, work, own.activity == Activity::in_constructor);
    own.until_tick += static_cast<std::int64_t>(random_below(2 * progress_per_tick(counts)) + 1);
  }
}

[[gnu::noinline]] void tick(bool tensor) {
  const OwnWork own_work;
  ThreadCounts& own = this_thread;
  const bool has_stack = python_thread() != nullptr;
  const bool is_native = !has_stack || (own.skipped_in_start_up == 0 && own.ticks_in_call >= kTicksOfLongCall);
  const std::uint64_t native_work = is_native ? address_of(&current_site(nullptr)) : 0;
  const std::uint32_t python_stack = current_python_stack();
  with_counts([&](Counts& counts) {
    own.activity = python_has_ended() ? Activity::once : activity_in(counts, python_stack);
    if (own.activity > Activity::in_constructor) {
      own.skipped_in_start_up =
          std::clamp<std::uint64_t>(2 * own.skipped_in_start_up, kProgressPerTensor, kMostSkippedInStartUp);
      own.until_tick = static_cast<std::int64_t>(own.skipped_in_start_up);
      return;
    }
    own.skipped_in_start_up = 0;
    own.ticks_in_call = std::exchange(own.python_stack, python_stack) == python_stack ? own.ticks_in_call + 1 : 0;
    tick_at_work(counts,
                 mix(mix(0, python_stack), !has_stack || own.ticks_in_call > kTicksOfLongCall ? native_work : 0),
                 tensor);
  });
}

}  // namespace

bool count_progress(BlockKind kind, std::uint64_t bytes) {
  if (counts_tests()) return runs_tests();
  const bool tensor = kind == BlockKind::tensor || kind == BlockKind::device_tensor;
  // What a program loads before it imports torch is part of its peak too.
  if (!levels.has_begun.load(kRelaxed) && !(finds_peak() && python_thread() != nullptr)) return false;
  ThreadCounts& own = this_thread;
  own.uncounted = tensor ? 0 : own.uncounted;
  if (own.uncounted != 0) {
    --own.uncounted;
    return own.activity != Activity::once;
  }
  if ((kind != BlockKind::block || bytes >= kLargeBlockBytes) && own.skipped_in_start_up != 0)
    own.until_tick = 0;  // the work may have begun
  own.until_tick -= tensor && own.skipped_in_start_up == 0 ? std::int64_t{kProgressPerTensor} : 1;
  if (own.until_tick <= 0) tick(tensor);
  if (tensor && own.skipped_in_start_up == 0 && settings->options.leaks) note_tensor_of_step(bytes);
  return own.activity != Activity::once;
}

SiteStacks stacks_for(std::uint64_t bytes) {
  if (counts_tests()) return stacks_for_test(bytes);
  return this_thread.activity == Activity::compiling ? SiteStacks::both_if_room : SiteStacks::both;
}

}  // namespace memprobe::guard

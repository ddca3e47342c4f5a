#include "in_process/program/faults/stepping.h"

#include <cerrno>
#include <utility>

#include "in_process/program/faults/reports.h"

namespace memprobe::guard {
namespace {

/// A step costs some 30 microseconds, so a program that keeps faulting spends well under a tenth of its time on them.
constexpr std::int64_t kNanosecondsPerStep = 500'000;
constexpr std::int64_t kMostStepsAtOnce = 4096;
/// A page that another thread opened stays open this long, so that its instruction gets to run.
constexpr std::int64_t kGraceNanoseconds = 1'000'000;

struct Steps {
  unsigned under_way;  ///< more than one if a signal handler faults in the middle of a step
  bool trap_was_blocked;
  bool left_pages_open;
};

constinit thread_local Steps own_steps{};
constinit struct {
  std::atomic<std::int64_t> left;
  std::atomic<std::int64_t> last_step_at;
} step_budget{};

/// Says whether that changed it.
bool set_trap_flag([[maybe_unused]] ucontext_t& context, [[maybe_unused]] bool on) {
#if defined(__x86_64__)
  constexpr greg_t kTrapFlag = 0x100;
  greg_t& flags = context.uc_mcontext.gregs[REG_EFL];
  const greg_t wanted = on ? flags | kTrapFlag : flags & ~kTrapFlag;
  return std::exchange(flags, wanted) != wanted;
#else
  return false;
#endif
}

/// Only the time between steps earns more, however long a step takes. Threads may race here, and lose a few.
bool take_step_from_budget() {
  const std::int64_t earned = (now_nanoseconds() - step_budget.last_step_at) / kNanosecondsPerStep;
  const std::int64_t left = std::min(step_budget.left + earned, kMostStepsAtOnce);
  step_budget.left = std::max<std::int64_t>(left - 1, 0);
  return left > 0;
}

bool open_page_for(const FaultRecord& record) {
  const RecursionGuard guard;
  return program_heap.open_page(record.address, record.access == Access::write);
}

void close_pages() {
  const RecursionGuard guard;
  own_steps.left_pages_open = false;
  program_heap.close_stepped_pages();
}

}  // namespace

bool step_over(FaultRecord& record, ucontext_t& context) {
  const bool may_step = take_step_from_budget();
  record.last = !open_page_for(record);
  report_fault(record, {.signals = 1});
  // Another thread may have closed the page during the report.
  if (record.last || !open_page_for(record)) return false;
  step_budget.last_step_at = now_nanoseconds();
  own_steps.left_pages_open = true;
  if (!in_allocator && may_step && set_trap_flag(context, true) && own_steps.under_way++ == 0)
    own_steps.trap_was_blocked = sigismember(&context.uc_sigmask, SIGTRAP) == 1;
  if (own_steps.under_way != 0) sigdelset(&context.uc_sigmask, SIGTRAP);
  return true;
}

bool end_step(const siginfo_t& details, ucontext_t& context) {
  if (details.si_signo != SIGTRAP || details.si_code <= 0 || own_steps.under_way == 0 || !set_trap_flag(context, false))
    return false;
  if (--own_steps.under_way == 0 && own_steps.trap_was_blocked) sigaddset(&context.uc_sigmask, SIGTRAP);
  close_pages();
  step_budget.last_step_at = now_nanoseconds();
  return true;
}

void close_pages_left_open() {
  const SavedErrno saved_errno;
  if (own_steps.left_pages_open || now_nanoseconds() - step_budget.last_step_at > kGraceNanoseconds) close_pages();
}

}  // namespace memprobe::guard

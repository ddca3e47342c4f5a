#include "in_process/program/faults/crashes.h"

#include <optional>
#include <utility>

#include "in_process/guard/signals.h"
#include "in_process/program/faults/reports.h"
#include "in_process/program/faults/threads.h"
#include "in_process/program/runtime/libraries.h"
#include "in_process/program/runtime/next.h"
#include "in_process/program/runtime/process.h"
#include "in_process/program/runtime/signal_mask.h"

namespace memprobe::guard {
namespace {

/// A handler that returns without mending the cause, as any that is written in Python does, would loop for ever.
constexpr int kMaxReturnsToOneFault = 100'000;

/// The signal that a thread has not yet recovered from.
struct Crash {
  FaultRecord record;
  bool is_bad_access;
  std::optional<Standing> told;  ///< to the supervisor
  const ucontext_t* context;     ///< on the signal stack, above the program's handler; null once that has returned
  bool raised_again;             ///< the handler did, and it arrives once that has returned
};

struct Repeats {
  std::uint64_t address;
  int count;
};

constinit thread_local Crash crash{};
constinit thread_local Repeats repeats{};
/// Set once the program has recovered from a bad access, as a virtual machine does all the time. From then on, one is
/// reported only when it proves fatal.
constinit std::atomic<bool> program_recovers = false;
constinit AddressRange abort_code;

bool has_handler(const struct sigaction& action) {
  return action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
}

bool has_flag(const struct sigaction& action, unsigned flag) {
  return (static_cast<unsigned>(action.sa_flags) & flag) != 0;
}

/// After a handler was left by an exception, the next signal's context lies at the same place, and not below it.
bool is_in_handler(const void* on_stack) {
  return address_of(crash.context) - address_of(on_stack) - 1 < kSignalStackBytes;
}

/// `signals` counts the handlers that this thread is in, back to that of the crash.
void tell(Standing standing, unsigned signals) {
  if (crash.told == Standing::certain || crash.told == standing) return;
  crash.told ? settle_crash(Standing::upheld) : report_fault(crash.record, {signals, standing});
  crash.told = standing;
}

void recover() {
  if (crash.told == Standing::provisional) settle_crash(Standing::withdrawn);
  if (crash.is_bad_access) program_recovers = true;
  crash = {};
}

bool is_pending(int number) {
  sigset_t pending;
  return sigpending(&pending) == 0 && sigismember(&pending, number) == 1;
}

/// Unlike `raise`, `abort` ends the process even when the handler returns.
bool was_raised_by_abort(const FaultRecord& record) {
  return record.signal == SIGABRT &&
         std::ranges::any_of(record.stack.frames, [](std::uint64_t address) { return abort_code.holds(address); });
}

/// The signals are blocked as the kernel would, but a fault on a guard page can still be reported from any handler
/// other than that of SIGSEGV.
void call_handler(struct sigaction& installed, siginfo_t* details, ucontext_t& context) {
  const struct sigaction action = installed;
  const int number = details->si_signo;
  if (has_flag(action, SA_RESETHAND)) installed.sa_handler = SIG_DFL;
  sigset_t blocked = action.sa_mask;
  if (!has_flag(action, SA_NODEFER)) sigaddset(&blocked, number);
  if (number != SIGSEGV) sigdelset(&blocked, SIGSEGV);
  change_signal_mask(SIG_BLOCK, blocked);  // until our handler returns
  has_flag(action, SA_SIGINFO) ? action.sa_sigaction(number, details, &context) : action.sa_handler(number);
}

/// A handler that mends a fault changes this: it maps or opens a page, or lets the thread go on elsewhere.
std::uint64_t hash_of_circumstances(const ucontext_t& context) {
  return hash_text(mapping_calls, {reinterpret_cast<const char*>(&context.uc_mcontext), sizeof context.uc_mcontext});
}

void after_handler_returned(const FaultRecord& record, bool changed_something) {
  crash.context = nullptr;
  crash.raised_again = is_pending(record.signal);
  if (crash.raised_again) return;
  if (was_raised_by_abort(crash.record)) return tell(Standing::certain, 1);
  if (crash.is_bad_access) {
    repeats = {record.address, repeats.address == record.address && !changed_something ? repeats.count + 1 : 0};
    if (repeats.count == kMaxReturnsToOneFault) {
      tell(Standing::certain, 1);
      die(record.signal);
    }
  }
  recover();
}

/// A jump that ends one of the library's own attempts is not the program's.
[[noreturn]] void jump_away(NextFunctions::Jump jump, sigjmp_buf target, int value) {
  if (fault_escape == nullptr && is_in_handler(__builtin_frame_address(0))) {
    recover();
    change_signal_mask(SIG_UNBLOCK, signal_set({SIGSEGV}));
  }
  jump(target, value);
  __builtin_unreachable();
}

}  // namespace

void handle_as_program_would(const FaultRecord& record, struct sigaction& action, siginfo_t* details,
                             ucontext_t& context) {
  const bool was_sent = details->si_code <= 0;
  if (action.sa_handler == SIG_IGN && was_sent && record.signal != SIGABRT) return;
  const bool is_nested = is_in_handler(&context);
  const unsigned signals = is_nested ? 2 : 1;
  if (!is_nested && !std::exchange(crash.raised_again, false)) {
    recover();  // from the last one, if a handler was left by an exception
    crash = {record, !was_sent && (record.signal == SIGSEGV || record.signal == SIGBUS)};
  }
  if (record.kind != FaultKind::signal || action.sa_handler == SIG_DFL || (!has_handler(action) && !was_sent)) {
    tell(Standing::certain, signals);
  } else if (record.signal == SIGABRT || (crash.is_bad_access && !program_recovers)) {
    // Programs raise the other signals on purpose, to try an instruction for example.
    tell(Standing::provisional, signals);
  }
  if (!has_handler(action))
    return crash.told == Standing::certain ? die(record.signal) : after_handler_returned(record, false);
  if (!is_nested) crash.context = &context;
  const std::uint64_t before = hash_of_circumstances(context);
  call_handler(action, details, context);
  if (!is_nested) after_handler_returned(record, hash_of_circumstances(context) != before);
}

void die(int number) {
  const struct sigaction by_default {};
  const bool is_fatal = next().sigaction(number, &by_default, nullptr) == 0;
  change_signal_mask(SIG_UNBLOCK, signal_set({number}));
  if (is_fatal) raise(number);
  _exit(128 + number);  // the first process of a container ignores a signal that it sends itself
}

void settle_crash_at_exit() {
  if (!is_in_handler(__builtin_frame_address(0))) return recover();
  if (crash.told || crash.is_bad_access) tell(Standing::certain, 1);
}

void find_abort() {
  for (const LibraryInfo& library : known_libraries()) {
    if (library.role == LibraryRole::libc && abort_code.begin == 0) abort_code = library.image.function("abort");
  }
}

void forget_crash_after_fork() { crash = {}; }

// A fortified build would rename the first three to the last, so these are given their symbols by hand.
#pragma GCC visibility push(default)
extern "C" {
void jump_with_mask(sigjmp_buf target, int value) asm("siglongjmp");
[[gnu::alias("siglongjmp")]] void plain_jump(sigjmp_buf, int) asm("longjmp");
[[gnu::alias("siglongjmp")]] void bsd_jump(sigjmp_buf, int) asm("_longjmp");
void fortified_jump(sigjmp_buf target, int value) asm("__longjmp_chk");

void jump_with_mask(sigjmp_buf target, int value) { jump_away(next().jump, target, value); }
void fortified_jump(sigjmp_buf target, int value) { jump_away(next().checked_jump, target, value); }
}
#pragma GCC visibility pop

}  // namespace memprobe::guard

#include "in_process/program/faults/handlers.h"

#include <unistd.h>

#include <cerrno>

#include "in_process/guard/signals.h"
#include "in_process/program/faults/aligned_access.h"
#include "in_process/program/faults/crashes.h"
#include "in_process/program/faults/reports.h"
#include "in_process/program/faults/stepping.h"
#include "in_process/program/faults/unmapped.h"
#include "in_process/program/runtime/next.h"
#include "in_process/program/runtime/process.h"

namespace memprobe::guard {
namespace {

constinit bool handlers_installed = false;
constinit std::array<struct sigaction, NSIG> program_actions{};

constexpr HeapQueries kQueries{
    .find_block = [](std::uintptr_t address,
                     BlockRecord& record) { return program_heap.find_guarding_block(address, record); },
    .address_being_freed = [] { return being_freed; }};

struct sigaction& program_action(int number) {
  return program_actions[static_cast<std::size_t>(number)];
}

bool is_ours(int number) { return handlers_installed && std::ranges::count(kFatalSignals, number) != 0; }

/// A vector access that would have been aligned, had its tensor started where LibTorch's do.
void recognise_placement_trap(const ucontext_t& context, FaultRecord& record) {
  std::optional<AlignedAccess> access;
  faults([&] { access = aligned_access_at(context); });
  BlockRecord block;
  if (!access || !program_heap.find_block(access->address, block) || !block.tensor || block.freed) return;
  if (access->address % access->alignment_bytes == 0 ||
      (access->address - block.address) % access->alignment_bytes != 0)
    return;
  record.kind = FaultKind::placement;
  record.address = access->address;
  record.block = block;
}

bool answer_request(const siginfo_t& details) {
  if (details.si_signo != SIGSEGV || details.si_code != SI_QUEUE) return false;
  const auto request = static_cast<ProcessRequest>(details.si_value.sival_int);
  if (request == ProcessRequest::native_stack) give_native_stack();
  if (request == ProcessRequest::report_hang) {
    FaultRecord record{.kind = FaultKind::stuck, .last = true};
    report_fault(record, {.signals = 1});
  }
  return request == ProcessRequest::native_stack || request == ProcessRequest::report_hang;
}

void on_fatal_signal(int number, siginfo_t* details, void* raw_context) {
  const SavedErrno saved_errno;
  auto& context = *static_cast<ucontext_t*>(raw_context);
  if (answer_request(*details) || end_step(*details, context)) return;
  escape_if_trying(*details);
  FaultRecord record = record_of_signal(number, *details, context, &kQueries);
  if (record.kind == FaultKind::guard_page) {
    if (!step_over(record, context)) die(number);
    return;
  }
  if (number == SIGSEGV && details->si_code == SI_KERNEL) recognise_placement_trap(context, record);
  if (record.kind == FaultKind::signal && record.has_address && find_unmapped(record.address, record.block))
    details->si_code = SEGV_MAPERR;
  handle_as_program_would(record, program_action(number), details, context);
}

/// The kernel ends a process that faults while SIGSEGV is blocked, and runs no handler.
int set_mask(decltype(NextFunctions::sigprocmask) set, int how, const sigset_t* mask, sigset_t* earlier) {
  if (!under_test || mask == nullptr || how == SIG_UNBLOCK) return set(how, mask, earlier);
  sigset_t allowed = *mask;
  sigdelset(&allowed, SIGSEGV);
  return set(how, &allowed, earlier);
}

sighandler_t set_handler(decltype(NextFunctions::signal) set, int number, sighandler_t handler, unsigned flags) {
  if (!is_ours(number) || handler == SIG_ERR) return set(number, handler);
  struct sigaction action {};
  action.sa_handler = handler;
  action.sa_flags = static_cast<int>(flags);
  struct sigaction earlier {};
  return sigaction(number, &action, &earlier) == 0 ? earlier.sa_handler : SIG_ERR;
}

}  // namespace

bool install_handlers() {
  if (handlers_installed) return true;
  struct sigaction action {};
  action.sa_sigaction = on_fatal_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER | SA_RESTART;
  find_abort();
  handlers_installed = std::ranges::all_of(
      kFatalSignals, [&](int number) { return next().sigaction(number, &action, &program_action(number)) == 0; });
  return handlers_installed;
}

#pragma GCC visibility push(default)

extern "C" int sigaction(int number, const struct sigaction* action, struct sigaction* earlier) noexcept {
  if (!is_ours(number)) return next().sigaction(number, action, earlier);
  const struct sigaction before = program_action(number);
  // A child of vfork shares this memory, and resets its handlers before exec.
  if (action != nullptr && getpid() != own_pid) return next().sigaction(number, action, earlier);
  if (action != nullptr) program_action(number) = *action;
  if (earlier != nullptr) *earlier = before;
  return 0;
}

extern "C" sighandler_t signal(int number, sighandler_t handler) noexcept {
  return set_handler(next().signal, number, handler, SA_RESTART);
}

/// What `signal` becomes in strict ISO C.
extern "C" sighandler_t __sysv_signal(int number, sighandler_t handler) noexcept {
  return set_handler(next().sysv_signal, number, handler, SA_RESETHAND | SA_NODEFER);
}

extern "C" [[gnu::alias("__sysv_signal")]] sighandler_t sysv_signal(int, sighandler_t) noexcept;

extern "C" int sigprocmask(int how, const sigset_t* mask, sigset_t* earlier) noexcept {
  return set_mask(next().sigprocmask, how, mask, earlier);
}

extern "C" int pthread_sigmask(int how, const sigset_t* mask, sigset_t* earlier) noexcept {
  return set_mask(next().pthread_sigmask, how, mask, earlier);
}

#pragma GCC visibility pop

}  // namespace memprobe::guard

#include "target/program/faults/handlers.h"

#include <unistd.h>

#include <cerrno>
#include <utility>

#include "target/guard/signals.h"
#include "target/program/faults/aligned_access.h"
#include "target/program/faults/reports.h"
#include "target/program/runtime/process.h"

namespace memprobe::guard {
namespace {

constexpr std::array kFatalSignals{SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP};

/// A handler that returns without mending the cause, as any that is written in Python does, would loop for ever.
constexpr int kMaxReturnsToOneFault = 100'000;

constinit bool handlers_installed = false;
constinit std::array<struct sigaction, NSIG> program_actions{};
/// Set once the program's handler has recovered from a fault, as a virtual machine's does all the time.
constinit std::atomic<bool> program_recovers = false;

struct Crash {
  bool reported;
  std::uint64_t address;
  int returns;
};
constinit thread_local Crash crash{};

constexpr HeapQueries kQueries{
    .find_block = [](std::uintptr_t address,
                     BlockRecord& record) { return program_heap.find_guarding_block(address, record); },
    .address_being_freed = [] { return being_freed; }};

int real_sigaction(int number, const struct sigaction* action, struct sigaction* earlier) {
  static int (*next)(int, const struct sigaction*, struct sigaction*) = nullptr;
  return next_function(next, "sigaction")(number, action, earlier);
}

struct sigaction& program_action(int number) {
  return program_actions[static_cast<std::size_t>(number)];
}

bool is_ours(int number) {
  return handlers_installed && std::find(kFatalSignals.begin(), kFatalSignals.end(), number) != kFatalSignals.end();
}

bool has_handler(const struct sigaction& action) {
  return action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
}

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

void report_crash(FaultRecord& record) {
  if (under_test && !std::exchange(crash.reported, true)) report_fault(record, true);
}

void die(int number) {
  const struct sigaction by_default {};
  real_sigaction(number, &by_default, nullptr);
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, number);
  pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
  raise(number);
}

void call_program_handler(FaultRecord& record, siginfo_t* details, void* context) {
  const int number = record.signal;
  const struct sigaction action = program_action(number);
  if ((static_cast<unsigned>(action.sa_flags) & SA_RESETHAND) != 0) program_action(number) = {};
  // A handler may never return, so a bad access is reported first. Programs raise the other signals on purpose, to try
  // an instruction for example.
  const bool is_bad_access = (number == SIGSEGV || number == SIGBUS) && details->si_code > 0;
  if ((is_bad_access && !program_recovers) || number == SIGABRT || record.kind != FaultKind::signal)
    report_crash(record);
  (action.sa_flags & SA_SIGINFO) != 0 ? action.sa_sigaction(number, details, context) : action.sa_handler(number);
  if (!has_handler(program_action(number)) || record.kind != FaultKind::signal) return;
  if (std::exchange(crash.reported, false)) retract_crash();
  if (!is_bad_access) return;
  program_recovers = true;
  crash.returns = std::exchange(crash.address, record.address) == record.address ? crash.returns + 1 : 0;
  if (crash.returns < kMaxReturnsToOneFault) return;
  report_crash(record);
  die(number);
}

bool answer_request(const siginfo_t& details) {
  if (details.si_signo != SIGSEGV || details.si_code != SI_QUEUE) return false;
  const auto request = static_cast<ProcessRequest>(details.si_value.sival_int);
  if (request == ProcessRequest::native_stack) give_native_stack();
  if (request == ProcessRequest::report_hang) {
    FaultRecord record{.kind = FaultKind::stuck, .last = true};
    report_fault(record, true);
  }
  return request == ProcessRequest::native_stack || request == ProcessRequest::report_hang;
}

void handle(int number, siginfo_t* details, ucontext_t* context) {
  if (answer_request(*details)) return;
  escape_if_trying();
  FaultRecord record = record_of_signal(number, *details, *context, &kQueries);
  if (record.kind == FaultKind::guard_page) {
    record.last = !program_heap.open_page(record.address, record.access == Access::write);
    report_fault(record, true);
    return record.last ? die(number) : void();
  }
  if (number == SIGSEGV && details->si_code == SI_KERNEL) recognise_placement_trap(*context, record);
  if (has_handler(program_action(number))) return call_program_handler(record, details, context);
  if (program_action(number).sa_handler == SIG_IGN && details->si_code <= 0 && number != SIGABRT) return;
  report_crash(record);
  die(number);
}

void on_fatal_signal(int number, siginfo_t* details, void* context) {
  const Setting keep_errno(errno, errno);
  handle(number, details, static_cast<ucontext_t*>(context));
}

/// The kernel ends a process that faults while SIGSEGV is blocked, and runs no handler.
int set_mask(int (*next)(int, const sigset_t*, sigset_t*), int how, const sigset_t* mask, sigset_t* earlier) {
  if (!under_test || mask == nullptr || how == SIG_UNBLOCK) return next(how, mask, earlier);
  sigset_t allowed = *mask;
  sigdelset(&allowed, SIGSEGV);
  return next(how, &allowed, earlier);
}

}  // namespace

void install_handlers() {
  if (handlers_installed) return;
  struct sigaction action {};
  action.sa_sigaction = on_fatal_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER | SA_RESTART;
  for (const int number : kFatalSignals) real_sigaction(number, &action, &program_action(number));
  handlers_installed = true;
}

#pragma GCC visibility push(default)

extern "C" int sigaction(int number, const struct sigaction* action, struct sigaction* earlier) noexcept {
  if (!is_ours(number)) return real_sigaction(number, action, earlier);
  const struct sigaction before = program_action(number);
  // A child of vfork shares this memory, and resets its handlers before exec.
  if (action != nullptr && getpid() != own_pid) return real_sigaction(number, action, earlier);
  if (action != nullptr) program_action(number) = *action;
  if (earlier != nullptr) *earlier = before;
  return 0;
}

extern "C" sighandler_t signal(int number, sighandler_t handler) noexcept {
  static sighandler_t (*next)(int, sighandler_t) = nullptr;
  if (!is_ours(number)) return next_function(next, "signal")(number, handler);
  struct sigaction action {};
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART;
  sigaction(number, &action, &action);
  return action.sa_handler;
}

extern "C" int sigprocmask(int how, const sigset_t* mask, sigset_t* earlier) noexcept {
  static int (*next)(int, const sigset_t*, sigset_t*) = nullptr;
  return set_mask(next_function(next, "sigprocmask"), how, mask, earlier);
}

extern "C" int pthread_sigmask(int how, const sigset_t* mask, sigset_t* earlier) noexcept {
  static int (*next)(int, const sigset_t*, sigset_t*) = nullptr;
  return set_mask(next_function(next, "pthread_sigmask"), how, mask, earlier);
}

#pragma GCC visibility pop

}  // namespace memprobe::guard

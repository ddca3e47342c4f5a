#include "in_process/guard/fault_handler.h"

#include <sched.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <string_view>

#include "common/base/capture_stack.h"

namespace memprobe {
namespace {

/// Distinct faults to report before giving up on the call.
constexpr std::size_t kMaxReported = 32;

struct Reported {
  FaultKind kind;
  Access access;
  std::uint64_t serial;

  bool operator==(const Reported&) const = default;
};

// A signal handler has no argument that could carry this state.
struct State {
  int socket = -1;
  pid_t pid = 0;
  const HeapQueries* heap = nullptr;
  std::atomic_flag busy;
  std::array<Reported, kMaxReported> reported{};
  std::atomic<std::size_t> reported_count = 0;
};
State state;

/// The supervisor's answer says that it has the record.
bool deliver(const FaultRecord& record) {
  char answer = 0;
  if (TEMP_FAILURE_RETRY(send(state.socket, &record, sizeof record, MSG_NOSIGNAL)) == sizeof record &&
      TEMP_FAILURE_RETRY(recv(state.socket, &answer, 1, 0)) == 1)
    return true;
  constexpr std::string_view kMessage = "memprobe: a fault could not be described, as the socket for it was closed\n";
  [[maybe_unused]] const auto written = write(STDERR_FILENO, kMessage.data(), kMessage.size());
  return false;
}

/// Sends the record, unless it repeats an earlier one, and says whether the thread may go on. It never goes on past a
/// fault that nobody has heard of.
bool report(FaultRecord& record, bool from_signal) {
  // How a process that the operator forked ends is the operator's business; a bad access in it is ours.
  if (getpid() != state.pid && record.block.serial == 0) return false;
  // This takes the heap's lock, whose holder may be waiting to report too.
  if (record.kind == FaultKind::guard_page)
    record.last = !state.heap->open_page(record.address, record.access == Access::write);
  while (state.busy.test_and_set()) sched_yield();
  const Reported key{record.kind, record.access, record.block.serial};
  auto* const known_end = state.reported.begin() + state.reported_count;
  const bool known = std::find(state.reported.begin(), known_end, key) != known_end;
  record.last = record.last || (!known && state.reported_count == kMaxReported);
  if (!known && !record.last) state.reported[state.reported_count++] = key;
  if (!known || record.last) {
    if (state.heap != nullptr) record.refused_bytes = state.heap->refused_bytes();
    faults(
        [&] { capture_stack(record.stack, from_signal ? 1 : 0); });  // a smashed stack gives as many frames as it can
    if (!deliver(record)) record.last = true;
  }
  state.busy.clear();
  return !record.last;
}

void on_signal(int number, siginfo_t* details, void* context) {
  escape_if_trying(*details);
  const int saved_errno = errno;
  FaultRecord record = record_of_signal(number, *details, *static_cast<ucontext_t*>(context), state.heap);
  if (!report(record, true)) {
    std::signal(number, SIG_DFL);
    std::raise(number);
  }
  errno = saved_errno;
}

/// The worker itself leaves through _exit, so only the code under test gets here.
void on_exit() {
  FaultRecord record{.kind = FaultKind::exit, .last = true};
  report(record, false);
}

}  // namespace

void install_fault_handler(int fault_socket, const HeapQueries* heap) {
  state.socket = fault_socket;
  state.pid = getpid();
  state.heap = heap;

  static std::array<char, std::size_t{256} << 10U> handler_stack;  // its own, so that a stack overflow is reported too
  const stack_t stack{.ss_sp = handler_stack.data(), .ss_flags = 0, .ss_size = handler_stack.size()};
  sigaltstack(&stack, nullptr);
  struct sigaction action {};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
  for (const int number : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP, kStuckSignal}) {
    sigaction(number, &action, nullptr);
  }
  std::atexit(on_exit);
}

void report_heap_fault(FaultKind kind, std::uintptr_t address, const BlockRecord& block) {
  FaultRecord record{.kind = kind, .has_address = true, .address = address, .block = block};
  if (!report(record, false)) _exit(EXIT_FAILURE);
}

void report_last_fault(FaultRecord record) {
  record.last = true;
  report(record, false);
  _exit(EXIT_FAILURE);
}

}  // namespace memprobe

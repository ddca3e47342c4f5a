#include "in_process/program/faults/reports.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <bit>
#include <utility>

#include "common/base/capture_stack.h"
#include "in_process/guard/address_table.h"
#include "in_process/guard/signals.h"
#include "in_process/program/faults/threads.h"
#include "in_process/program/faults/watch_script.h"
#include "in_process/program/python/frames.h"
#include "in_process/program/python/interpreter.h"
#include "in_process/program/python/stacks.h"
#include "in_process/program/runtime/connection.h"
#include "in_process/program/runtime/environment.h"
#include "in_process/program/runtime/process.h"
#include "in_process/program/runtime/running_test.h"
#include "in_process/program/runtime/signal_mask.h"

namespace memprobe::guard {
namespace {

/// Up to this many of one fault are sent one by one; after that, at each power of two.
constexpr std::uint64_t kSentOneByOne = 16;
constexpr std::size_t kFramesThatTellApart = 12;
constexpr int kStackPatienceMilliseconds = 1000;

struct Seen {
  std::uint64_t count;
  std::uint64_t last_serial;
};

struct Reports {
  ProgramFaultRecord message;
  AddressTable<Seen> seen;
};

/// What a helper thread asks of the thread that started it.
struct CreatorQuestion {
  std::atomic<DeepStack*> wanted_stack;
  std::atomic<const void*> python_thread;
};

constinit std::atomic_flag report_under_way;
/// `report_under_way` guards it.
constinit Reports reports;
constinit CreatorQuestion creator_question{};
constinit thread_local bool reporting = false;

/// Its holder waits for the supervisor, so others may wait for longer than for a lock.
class ReportLock {
 public:
  ReportLock() {
    constexpr int kMostPauses = 1'000'000;
    for (int pauses = 0; pauses < kMostPauses && !(is_held_ = !report_under_way.test_and_set()); ++pauses) usleep(200);
  }
  ReportLock(const ReportLock&) = delete;
  ReportLock& operator=(const ReportLock&) = delete;
  ~ReportLock() {
    if (is_held_) report_under_way.clear();
  }

  explicit operator bool() const { return is_held_; }

 private:
  OnlyFaultSignals undisturbed_;
  NoCancellation uninterrupted_;
  ScopedValue<bool> reporting_{reporting, true};
  bool is_held_ = false;
};

void deliver(const void* python_thread, const BlockRecord& block) {
  Connection connection;
  connection.send(&reports.message, sizeof reports.message);
  send_frames_of(python_thread, connection);
  send_python_stack(block.python_allocated_at, connection);
  send_python_stack(block.python_freed_at, connection);
  std::array<char, 1> answer{};
  ++(connection.finish() && connection.receive(answer) == 1 ? program->delivered_faults : program->undelivered_faults);
}

/// A function that calls itself counts once, or each path through its recursion would be a fault of its own.
std::uint64_t hash_frames(std::uint64_t hash, const RawStack& stack) {
  const void* inner = nullptr;
  std::size_t taken = 0;
  for (const std::uint64_t address : stack.taken()) {
    const void* function = _Unwind_FindEnclosingFunction(bytes_at(address + 1));  // it takes a return address
    if (std::exchange(inner, function) == function && function != nullptr) continue;
    hash = mix(hash, address);
    if (++taken == kFramesThatTellApart) break;
  }
  return hash;
}

/// How many faults this one stands for; 0 when it need not be sent.
std::uint64_t count_fault(const FaultRecord& record) {
  std::uint64_t key = hash_text(python_stack_key(python_thread()), reports.message.test.data());
  key = mix(mix(key, static_cast<std::uint64_t>(record.kind)),
            static_cast<std::uint64_t>(record.access) * 2 + (record.block.freed ? 1 : 0));
  key = hash_frames(key, record.stack) | 1U;
  const RecursionGuard guard;
  if (reports.seen.find(key) == nullptr && !reports.seen.insert(key, {})) return 1;
  Seen& entry = *reports.seen.find(key);
  // One loop that runs over many pages of a block is one fault.
  if (record.block.serial != 0 && std::exchange(entry.last_serial, record.block.serial) == record.block.serial)
    return 0;
  if (++entry.count <= kSentOneByOne) return 1;
  return std::has_single_bit(entry.count) ? entry.count / 2 : 0;
}

void ask_creator_for_its_stack() {
  siginfo_t request{};
  request.si_signo = SIGSEGV;
  request.si_code = SI_QUEUE;
  request.si_pid = getpid();
  request.si_value.sival_int = static_cast<int>(ProcessRequest::native_stack);
  creator_question.wanted_stack = &reports.message.creator_stack;
  const bool asked = syscall(SYS_rt_tgsigqueueinfo, getpid(), creator.id, SIGSEGV, &request) == 0;
  for (int waited = 0; asked && creator_question.wanted_stack != nullptr && waited < kStackPatienceMilliseconds;
       ++waited)
    usleep(1000);
  creator_question.wanted_stack = nullptr;
}

bool calls_torch_ops(const void* thread) {
  bool found = false;
  faults([&] {
    for (PythonFrames frames(thread); !found && frames.advance();) found = frames.file_ends_with("/torch/_ops.py");
  });
  return found;
}

/// Returns the Python thread that the fault belongs to: this one, else its creator, else the oldest.
const void* describe_threads(const FaultRecord& record) {
  const auto runs_python = [](const void* thread) { return python_stack_key(thread) != 0; };
  const bool is_helper = creator.id != 0 && !runs_python(python_thread());
  reports.message.thread = pthread_self();
  reports.message.creator_stack = {};
  creator_question.python_thread = nullptr;
  if (is_helper) ask_creator_for_its_stack();
  const void* thread = is_helper ? creator_question.python_thread.load() : python_thread();
  if (!runs_python(thread)) return oldest_python_thread();
  // Asking Python allocates, which hangs if the fault struck inside malloc.
  const bool may_allocate = !in_allocator && record.signal != SIGABRT && record.kind != FaultKind::stuck;
  if (reports.message.operator_name[0] == 0 && may_allocate && calls_torch_ops(thread))
    ask_for_running_operator(is_helper ? creator.handle : reports.message.thread, reports.message.operator_name);
  return thread;
}

}  // namespace

void report_fault(FaultRecord& record, const Occasion& occasion) {
  if (reporting) {
    ++program->undelivered_faults;
    return;
  }
  const ReportLock lock;
  if (!lock) return void(++program->undelivered_faults);
  faults([&] { capture_stack(record.stack, occasion.signals); });  // a smashed stack gives as many frames as it can
  read_running_test(reports.message.test);
  reports.message.count = record.last ? 1 : count_fault(record);
  if (reports.message.count == 0) return;
  reports.message.record = record;
  reports.message.standing = occasion.standing;
  faults([&] { capture_stack(reports.message.deep_stack, occasion.signals); });
  set_text(reports.message.operator_name, occasion.operator_name);
  read_rank(reports.message.rank);
  reports.message.python = python_place();
  deliver(describe_threads(record), record.block);
}

void settle_crash(Standing standing) {
  if (reporting) return;
  const ReportLock lock;
  if (!lock) return void(++program->undelivered_faults);
  reports.message.standing = standing;
  reports.message.thread = pthread_self();
  deliver(nullptr, {});
}

void give_native_stack() {
  DeepStack* wanted = creator_question.wanted_stack;
  if (wanted == nullptr) return;
  faults([&] { capture_stack(*wanted, 1); });
  creator_question.python_thread = python_thread();
  creator_question.wanted_stack = nullptr;
}

/// Another thread may have been changing the table.
void reset_reports_after_fork() {
  if (report_under_way.test()) reports.seen = {};
  report_under_way.clear();
}

}  // namespace memprobe::guard

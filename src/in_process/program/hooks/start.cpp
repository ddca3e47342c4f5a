#include "in_process/program/hooks/start.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <tuple>
#include <utility>

#include "in_process/guard/proof.h"
#include "in_process/program/counting/growth/births.h"
#include "in_process/program/counting/growth/spans.h"
#include "in_process/program/counting/outbox.h"
#include "in_process/program/counting/pauses.h"
#include "in_process/program/counting/peak/peak.h"
#include "in_process/program/faults/blocks.h"
#include "in_process/program/faults/crashes.h"
#include "in_process/program/faults/handlers.h"
#include "in_process/program/faults/overhead.h"
#include "in_process/program/faults/reports.h"
#include "in_process/program/faults/threads.h"
#include "in_process/program/faults/unmapped.h"
#include "in_process/program/faults/watch_script.h"
#include "in_process/program/hooks/mappings.h"
#include "in_process/program/hooks/tensors.h"
#include "in_process/program/python/interpreter.h"
#include "in_process/program/python/stacks.h"
#include "in_process/program/runtime/bindings.h"
#include "in_process/program/runtime/connection.h"
#include "in_process/program/runtime/environment.h"
#include "in_process/program/runtime/next.h"
#include "in_process/program/runtime/process.h"
#include "in_process/program/runtime/sites.h"
#include "in_process/program/runtime/state_file.h"

namespace memprobe::guard {
namespace {

constinit struct {
  bool is_prepared;
  bool are_followed;
} forks{};

/// Which of the locks this thread has got for its fork.
constinit thread_local std::array<bool, 4> holds_lock{};
constinit thread_local std::uint32_t site_of_fork = kNoSite;

/// A child must not inherit a lock that another thread holds.
std::array<BoundedMutex*, 4> locks() {
  return {&guarded_counts.mutex(), &python_stacks_mutex(), &sites_mutex(), &unmapped_mutex()};
}

/// A fork handler that runs in between gets its blocks from the platform.
void before_fork() {
  site_of_fork = site_of_birth();
  in_allocator = true;
  std::ranges::transform(locks(), holds_lock.begin(), &BoundedMutex::lock);
  pthread_mutex_lock(&program_heap.mutex());
}

void release_locks() {
  pthread_mutex_unlock(&program_heap.mutex());
  for (std::size_t i = 0; i < holds_lock.size(); ++i) {
    if (holds_lock[i]) locks()[i]->unlock();
  }
}

void after_fork_in_parent() {
  release_locks();
  in_allocator = false;
}

void begin_counts_anew(Counts& counts, pid_t parent) {
  ++levels.fork_depth;
  forget_peak_after_fork(counts);
  counts.own.outbox.release();
  counts.own = {};
  restart_history(counts);
  for (CountedSite& site : counts.sites()) site.is_described = false;
  forget_outbox_after_fork(parent, counts.sites().size());
}

void after_fork_in_child() {
  release_locks();
  const pid_t parent = std::exchange(own_pid, getpid());
  note_birth(own_pid, parent, site_of_fork);
  this_thread.should_send = false;
  creator = {};
  reset_reports_after_fork();
  forget_crash_after_fork();
  forget_guard_time_after_fork();
  forget_proof_after_fork();
  if (program != nullptr) with_counts([&](Counts& counts) { begin_counts_anew(counts, parent); });
  in_allocator = false;
}

void once_python_has_started() {
  if (counts_bytes()) call_at_python_exit(pause_at_exit);
  if (!counts_bytes() || settings->options.simulates()) start_watch_script();
}

/// This comes before other libraries' constructors. Their fork handlers, which may wait for a thread that frees a
/// block, are then registered later, and so run outside our locks.
void prepare_once() {
  if (std::exchange(forks.is_prepared, true)) return;
  next();
  runtime_sources();
  forks.are_followed = pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child) == 0;
}

ProgramState* ask_for_state() {
  constexpr ProgramMessage kJoin = ProgramMessage::join;
  Connection connection;
  connection.send(&kJoin, sizeof kJoin);
  return map_shared<ProgramState>(connection.finish() ? connection.receive_file() : -1);
}

void leave_unwatched_mark() {
  const int file = memfd_create(kUnwatchedMark, MFD_CLOEXEC);
  if (file < 0) return;
  std::ignore = mmap(nullptr, 1, PROT_NONE, MAP_PRIVATE, file, 0);  // nobody is left to tell of a failure
  close(file);
}

void redirect_symbols(std::span<const LibraryInfo> loaded) {
  const RecursionGuard guard;
  if (!std::ranges::all_of(loaded, redirect_symbols_of)) ++program->unredirected_processes;
}

[[gnu::constructor]] void start() {
  const SavedErrno saved_errno;
  prepare_once();
  refresh_libraries();
  copy_variables();
  settings = map_settings();
  ProgramState* state = map_state(settings);
  if (state == nullptr && settings != nullptr) state = ask_for_state();
  if (state == nullptr) return leave_unwatched_mark();
  own_pid = getpid();
  const bool has_python = find_python(once_python_has_started);
  dlerror();
  on_spawn = [](pid_t child) { note_birth(child, own_pid, site_of_birth()); };
  program = state;
  redirect_symbols(known_libraries());
  if (counts_bytes()) redirect_libc_function("syscall", reinterpret_cast<const void*>(counted_syscall));
  if (has_python) start_watching();
  prove_guard_once();  // a C++ program has loaded LibTorch by now
}

[[gnu::destructor]] void finish() {
  if (!under_test || getpid() != own_pid) return;
  settle_crash_at_exit();
  check_live_blocks();
  if (counts_bytes()) send_last_counts();
}

}  // namespace

const char* start_watching() {
  if (under_test) return nullptr;
  if (!forks.are_followed) return "it could not follow forks";
  if (!counts_bytes() && !program_heap.begin_program()) return "it could not reserve address space; raise ulimit -v";
  program_heap.set_fault_handler(on_heap_fault, [](const void* address) { return address_of(&library_of(address)); });
  if (!install_handlers()) return "it could not handle signals";
  prepare_thread_for_faults();
  under_test = true;
  return nullptr;
}

#pragma GCC visibility push(default)

/// This is gprof's hook. Each library calls it just before its constructors, from within the loader, which makes it the
/// one moment at which the loader's lock is safe to take. Wrapping dlopen instead would change which search path it
/// uses.
extern "C" void __gmon_start__() {
  const SavedErrno saved_errno;
  prepare_once();
  refresh_libraries();
  if (program == nullptr) return;
  const LibraryInfo& library = library_of(__builtin_return_address(0));
  redirect_symbols({&library, 1});
  prove_guard_as_library_starts(library);
}

/// multiprocessing ends its children this way, which runs no destructor.
extern "C" void _exit(int status) {
  finish();
  for (;;) syscall(SYS_exit_group, status);
}

extern "C" void _Exit(int status) noexcept { _exit(status); }

#pragma GCC visibility pop

}  // namespace memprobe::guard

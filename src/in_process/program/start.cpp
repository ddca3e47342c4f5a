#include "in_process/program/start.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <tuple>
#include <utility>

#include "in_process/guard/proof.h"
#include "in_process/program/faults/blocks.h"
#include "in_process/program/faults/crashes.h"
#include "in_process/program/faults/handlers.h"
#include "in_process/program/faults/overhead.h"
#include "in_process/program/faults/reports.h"
#include "in_process/program/faults/unmapped.h"
#include "in_process/program/holders/walks.h"
#include "in_process/program/mappings.h"
#include "in_process/program/memory/copied_pages.h"
#include "in_process/program/memory/peak.h"
#include "in_process/program/runtime/bindings.h"
#include "in_process/program/runtime/connection.h"
#include "in_process/program/runtime/next.h"
#include "in_process/program/runtime/process.h"
#include "in_process/program/runtime/python.h"
#include "in_process/program/runtime/python_stacks.h"
#include "in_process/program/runtime/sites.h"
#include "in_process/program/runtime/state_file.h"
#include "in_process/program/runtime/threads.h"
#include "in_process/program/tensors.h"

namespace memprobe::guard {
namespace {

constinit bool follows_forks = false;

/// A child must not inherit a lock that another thread holds.
std::array<pthread_mutex_t*, 5> locks() {
  return {&history_mutex(), &python_stacks_mutex(), &sites_mutex(), &unmapped_mutex(), &program_heap.mutex()};
}

/// A fork handler that runs in between gets its blocks from the platform.
void before_fork() {
  in_allocator = true;
  for (pthread_mutex_t* mutex : locks()) pthread_mutex_lock(mutex);
}

void after_fork() {
  for (pthread_mutex_t* mutex : locks()) pthread_mutex_unlock(mutex);
  in_allocator = false;
}

void after_fork_in_child() {
  after_fork();
  own_pid = getpid();
  creator = {};
  reset_reports_after_fork();
  forget_crash_after_fork();
  forget_guard_time_after_fork();
  ++fork_depth;
  restart_history();
  forget_peak_after_fork();
  forget_walks_after_fork();
  forget_proof_after_fork();
}

/// This comes before other libraries' constructors. Their fork handlers, which may wait for a thread that frees a
/// block, are then registered later, and so run outside our locks.
void prepare_once() {
  static constinit bool prepared = false;
  if (std::exchange(prepared, true)) return;
  next();
  runtime_sources();
  follows_forks = pthread_atfork(before_fork, after_fork, after_fork_in_child) == 0;
}

ProgramState* ask_for_state() {
  constexpr ProgramMessage kJoin = ProgramMessage::join;
  Connection connection;
  connection.send(&kJoin, sizeof kJoin);
  return map_shared<ProgramState>(connection.finish_and_receive_file());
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
  settings = map_settings();
  ProgramState* state = map_state(settings);
  if (state == nullptr && settings != nullptr) state = ask_for_state();
  if (state == nullptr) return leave_unwatched_mark();
  own_pid = getpid();
  const bool has_python = find_python(prepare_for_walks);
  dlerror();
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
  if (counts_bytes()) note_peak_at_exit();
}

}  // namespace

const char* start_watching() {
  if (under_test) return nullptr;
  if (!follows_forks) return "it could not follow forks";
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

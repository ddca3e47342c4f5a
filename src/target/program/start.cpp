#include "target/program/start.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

#include "target/program/faults/blocks.h"
#include "target/program/faults/handlers.h"
#include "target/program/faults/reports.h"
#include "target/program/memory/history.h"
#include "target/program/runtime/process.h"
#include "target/program/runtime/python.h"
#include "target/program/runtime/python_stacks.h"
#include "target/program/runtime/sites.h"
#include "target/program/runtime/state_file.h"
#include "target/program/runtime/threads.h"
#include "target/program/tensors.h"

namespace memprobe::guard {
namespace {

/// A child must not inherit a lock that another thread holds.
std::array<pthread_mutex_t*, 4> locks() {
  return {&history_mutex(), &python_stacks_mutex(), &sites_mutex(), &program_heap.mutex()};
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
  restart_history_after_fork();
  forget_proof_after_fork();
}

[[gnu::constructor]] void start() {
  const Setting keep_errno(errno, errno);
  ProgramState* state = map_state();
  if (state == nullptr) return;
  own_pid = getpid();
  pthread_atfork(before_fork, after_fork, after_fork_in_child);
  const bool has_python = find_python();
  dlerror();
  program = state;
  if (has_python) start_watching();
  prove_guard_once();  // a C++ program has loaded LibTorch by now
}

[[gnu::destructor]] void finish() {
  if (under_test && getpid() == own_pid) check_blocks_at_exit();
}

}  // namespace

bool start_watching() {
  if (under_test) return true;
  if (!counts_bytes() && !program_heap.begin_program()) return false;
  program_heap.set_fault_handler(on_heap_fault);
  install_handlers();
  prepare_thread_for_faults();
  under_test = true;
  return true;
}

/// multiprocessing ends its children this way, which runs no destructor.
extern "C" [[gnu::visibility("default")]] void _exit(int status) {  // NOLINT(bugprone-reserved-identifier)
  finish();
  for (;;) syscall(SYS_exit_group, status);
}

}  // namespace memprobe::guard

#include "in_process/program/faults/threads.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

#include "in_process/program/faults/crashes.h"
#include "in_process/program/faults/unmapped.h"
#include "in_process/program/python/interpreter.h"
#include "in_process/program/runtime/process.h"
#include "in_process/program/runtime/signal_mask.h"

namespace memprobe::guard {
namespace {

struct Start {
  void* (*routine)(void*);
  void* argument;
  ThreadName creator;
};

/// A thread that ends inside a handler is still on that stack, which then stays.
void end_thread(void* signal_stack) {
  settle_crash_at_exit();
  const stack_t none{.ss_flags = SS_DISABLE};
  if (sigaltstack(&none, nullptr) == 0) unmap_pages(signal_stack, kSignalStackBytes);
}

void* start_thread(void* argument) {
  const Start start = *static_cast<Start*>(argument);
  platform_free(argument);
  creator = start.creator;
  prepare_thread_for_faults();
  return start.routine(start.argument);
}

}  // namespace

void prepare_thread_for_faults() {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  static pthread_key_t key{};
  static bool has_key = false;
  pthread_once(&once, [] { has_key = pthread_key_create(&key, end_thread) == 0; });
  // Without a stack of its own, only an overflow of the thread's stack goes undescribed.
  if (void* pages = has_key ? map_pages(kSignalStackBytes) : nullptr) {
    const stack_t stack{.ss_sp = pages, .ss_size = kSignalStackBytes};
    if (pthread_setspecific(key, pages) == 0 && sigaltstack(&stack, nullptr) == 0) pages = nullptr;
    if (pages != nullptr && pthread_setspecific(key, nullptr) == 0) unmap_pages(pages, kSignalStackBytes);
  }
  change_signal_mask(SIG_UNBLOCK, signal_set({SIGSEGV}));
}

extern "C" [[gnu::visibility("default")]] int pthread_create(pthread_t* thread, const pthread_attr_t* attributes,
                                                             void* (*routine)(void*), void* argument) noexcept {
  if (!under_test) return next().pthread_create(thread, attributes, routine, argument);
  auto* start = static_cast<Start*>(platform_allocate({.size_bytes = sizeof(Start)}));
  if (start == nullptr) return EAGAIN;
  const ThreadName self{pthread_self(), static_cast<pid_t>(syscall(SYS_gettid))};
  *start = {routine, argument, creator.id == 0 || python_thread() != nullptr ? self : creator};
  int error = next().pthread_create(thread, attributes, start_thread, start);
  if (error == EAGAIN && give_back_all()) error = next().pthread_create(thread, attributes, start_thread, start);
  if (error != 0) platform_free(start);
  return error;
}

}  // namespace memprobe::guard

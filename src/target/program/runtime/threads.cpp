#include "target/program/runtime/threads.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

#include "target/program/runtime/process.h"
#include "target/program/runtime/python.h"

namespace memprobe::guard {
namespace {

constexpr std::size_t kSignalStackBytes = std::size_t{256} << 10U;

struct Start {
  void* (*routine)(void*);
  void* argument;
  ThreadName creator;
};

void drop_signal_stack(void* pages) {
  const stack_t none{.ss_flags = SS_DISABLE};
  sigaltstack(&none, nullptr);
  munmap(pages, kSignalStackBytes);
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
  pthread_once(&once, [] { pthread_key_create(&key, drop_signal_stack); });
  if (void* pages = map_pages(kSignalStackBytes)) {
    const stack_t stack{.ss_sp = pages, .ss_size = kSignalStackBytes};
    sigaltstack(&stack, nullptr);
    pthread_setspecific(key, pages);
  }
  sigset_t faults;
  sigemptyset(&faults);
  sigaddset(&faults, SIGSEGV);
  pthread_sigmask(SIG_UNBLOCK, &faults, nullptr);
}

extern "C" [[gnu::visibility("default")]] int pthread_create(pthread_t* thread, const pthread_attr_t* attributes,
                                                             void* (*routine)(void*), void* argument) noexcept {
  static decltype(::pthread_create)* next = nullptr;
  next_function(next, "pthread_create");
  if (!under_test) return next(thread, attributes, routine, argument);
  auto* start = static_cast<Start*>(platform_allocate({.size_bytes = sizeof(Start)}));
  if (start == nullptr) return EAGAIN;
  const ThreadName self{pthread_self(), static_cast<pid_t>(syscall(SYS_gettid))};
  *start = {routine, argument, creator.id == 0 || is_python_thread() ? self : creator};
  const int error = next(thread, attributes, start_thread, start);
  if (error != 0) platform_free(start);
  return error;
}

}  // namespace memprobe::guard

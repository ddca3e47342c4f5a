#include "in_process/worker/thread_limit.h"

#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

namespace memprobe {
namespace {

// pthread_create has no argument that could carry this state, and a library may call it before main.
const std::function<void(const Trouble&)>* tell_refusal = nullptr;
thread_local bool threads_are_optional = false;

}  // namespace

void on_refused_thread(std::function<void(const Trouble&)> tell) {
  static std::function<void(const Trouble&)> kept;
  kept = std::move(tell);
  tell_refusal = &kept;
}

ThreadsAreOptional::ThreadsAreOptional() { threads_are_optional = true; }
ThreadsAreOptional::~ThreadsAreOptional() { threads_are_optional = false; }

extern "C" [[gnu::visibility("default")]] int pthread_create(pthread_t* thread, const pthread_attr_t* attributes,
                                                             void* (*start)(void*), void* argument) noexcept {
  static const auto next = reinterpret_cast<decltype(&::pthread_create)>(dlsym(RTLD_NEXT, "pthread_create"));
  const int error_number = next(thread, attributes, start, argument);
  if (error_number != EAGAIN || threads_are_optional || tell_refusal == nullptr) return error_number;
  (*tell_refusal)(
      {Obstacle::busy_machine,
       "the machine refused to start a thread; raise ulimit -u or the cgroup's pids.max, or lower --threads "
       "and --jobs"});
  _exit(EXIT_FAILURE);
}

}  // namespace memprobe

#pragma once

// When the machine refuses a thread, OpenMP exits and LibTorch's thread pool waits forever. Neither is the operator's
// fault, so the worker stands in front of pthread_create, and ends with an obstacle that says what happened.

#include <functional>

#include "memprobe/obstacle.h"

namespace memprobe {

/// `tell` hears of a refused thread, on the thread that asked for it. The process then ends.
void on_refused_thread(std::function<void(const Trouble&)> tell);

/// While it lives, this thread may be refused another and go on.
class ThreadsAreOptional {
 public:
  ThreadsAreOptional();
  ThreadsAreOptional(const ThreadsAreOptional&) = delete;
  ThreadsAreOptional& operator=(const ThreadsAreOptional&) = delete;
  ~ThreadsAreOptional();
};

}  // namespace memprobe

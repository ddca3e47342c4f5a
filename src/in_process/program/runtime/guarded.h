#pragma once

#include <pthread.h>

#include <atomic>

namespace memprobe::guard {

/// A mutex that is waited for up to ten seconds. Once that has failed, it is not waited for until it was free again.
class BoundedMutex {
 public:
  [[nodiscard]] bool lock() {
    if (pthread_mutex_trylock(&mutex_) != 0 && !wait()) return false;
    is_stuck_.store(false, std::memory_order_relaxed);
    return true;
  }

  void unlock() { pthread_mutex_unlock(&mutex_); }

 private:
  bool wait();

  pthread_mutex_t mutex_ = PTHREAD_MUTEX_INITIALIZER;
  std::atomic<bool> is_stuck_ = false;
};

/// State that is reached only through its lock. Nothing that waits may be done under that.
template <typename State>
class Guarded {
 public:
  /// Says whether the work was done.
  template <typename Work>
  bool with(Work work) {
    if (!mutex_.lock()) return false;
    work(state_);
    mutex_.unlock();
    return true;
  }

  /// For holding it across a fork.
  BoundedMutex& mutex() { return mutex_; }

 private:
  BoundedMutex mutex_;
  State state_{};
};

}  // namespace memprobe::guard

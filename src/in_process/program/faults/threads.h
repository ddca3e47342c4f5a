#pragma once

// Each new thread gets a stack for signals, and remembers which thread started it: a fault on an OpenMP thread belongs
// to the Python line of that one.

#include <sys/types.h>

#include <cstddef>
#include <cstdint>

namespace memprobe::guard {

inline constexpr std::size_t kSignalStackBytes = std::size_t{256} << 10U;

struct ThreadName {
  std::uint64_t handle = 0;  ///< its pthread_t, by which Python knows it
  pid_t id = 0;
};

/// The nearest Python thread among those that started this one, else the first of them. Zero for the main thread.
inline constinit thread_local ThreadName creator;

/// Lets this thread report a fault even when its stack has overflowed, or its parent had blocked the signal.
void prepare_thread_for_faults();

}  // namespace memprobe::guard

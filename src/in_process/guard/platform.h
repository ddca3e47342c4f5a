#pragma once

#include "memprobe/guard.h"

// The allocator that would serve the process without the guard heap, and raw memory for the guard heap's own tables.

#include <pthread.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

namespace memprobe::guard {

inline constexpr std::size_t kMallocAlignment = alignof(std::max_align_t);

/// A block must go back the way it came.
enum class Family : std::uint8_t { malloc, single_new, array_new };

/// A native stack at which a whole program allocates or frees.
struct Site {
  RawStack stack;
  std::atomic<std::size_t> live_blocks;      ///< with guard pages
  std::atomic<bool> has_freed;               ///< one of its blocks
  std::atomic<std::size_t>* library_blocks;  ///< the same count for all sites of its library
};

/// Where a whole program makes a call. The heap finds that out itself in a run that traces.
struct Trace {
  Site* site = nullptr;
  std::uint32_t python_stack = 0;
};

/// One call of the malloc family, of `operator new` or of LibTorch's allocator.
struct Allocation {
  std::size_t size_bytes = 0;
  std::size_t alignment_bytes = kMallocAlignment;
  bool zeroed = false;
  bool tensor = false;
  const void* caller = nullptr;
  Family family = Family::malloc;
  Trace trace;
  std::optional<Placement> placement;  ///< in place of the run's
  bool canary_only = false;
  bool names_alignment = true;  ///< false for malloc and `new`, which the platform may align less for a small block
};

void* platform_allocate(const Allocation& allocation);
const void* platform_malloc();
void* platform_reallocate(void* block, std::size_t size_bytes);
void platform_free(void* block);
std::size_t platform_usable_size(void* block);

/// The place in loading order of the library that holds the address; the number of libraries when none does.
std::size_t library_at(const void* address);

std::size_t system_page_bytes();
/// Zeroed pages that cost nothing until they are touched, or null.
void* map_pages(std::size_t size_bytes);
/// If this fails, as it can when the process has too many mappings, the pages are only wasted.
void unmap_pages(void* pages, std::size_t size_bytes);
/// For advice that saves time or memory, and that nothing relies on: a kernel may refuse it.
void advise(std::uintptr_t address, std::size_t size_bytes, int advice);

/// Reads what fits, and ends it with a zero byte. False when nothing could be read.
bool read_small_file(const char* path, std::span<char> into);

constexpr std::uintptr_t align_down(std::uintptr_t value, std::size_t alignment) { return value & ~(alignment - 1); }
constexpr std::uintptr_t align_up(std::uintptr_t value, std::size_t alignment) {
  return align_down(value + alignment - 1, alignment);
}

inline std::uintptr_t address_of(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }
inline unsigned char* bytes_at(std::uintptr_t address) { return reinterpret_cast<unsigned char*>(address); }

/// Until the end of the scope, no call of this thread's is a cancellation point. malloc is none, so nothing that it
/// calls may be.
class NoCancellation {
 public:
  NoCancellation() { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &earlier_); }
  NoCancellation(const NoCancellation&) = delete;
  NoCancellation& operator=(const NoCancellation&) = delete;
  ~NoCancellation() { pthread_setcancelstate(earlier_, nullptr); }

 private:
  int earlier_ = PTHREAD_CANCEL_ENABLE;
};

class Lock {
 public:
  explicit Lock(pthread_mutex_t& mutex) : mutex_(mutex) { pthread_mutex_lock(&mutex_); }
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
  ~Lock() { pthread_mutex_unlock(&mutex_); }

 private:
  pthread_mutex_t& mutex_;
};

/// For a signal handler, which may have interrupted the holder. It gives up after ten seconds.
class PatientLock {
 public:
  explicit PatientLock(pthread_mutex_t& mutex);
  PatientLock(const PatientLock&) = delete;
  PatientLock& operator=(const PatientLock&) = delete;
  ~PatientLock();

  explicit operator bool() const { return held_ != nullptr; }

 private:
  pthread_mutex_t* held_ = nullptr;
};

}  // namespace memprobe::guard

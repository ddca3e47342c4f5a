#include "failing_calls.h"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstring>
#include <mutex>
#include <random>

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's --wrap gives these names
extern "C" {
void* __real_mmap(void*, std::size_t, int, int, int, off_t);
void* __real_mremap(void*, std::size_t, std::size_t, int, ...);
int __real_mprotect(void*, std::size_t, int);
int __real_madvise(void*, std::size_t, int);
int __real_munlock(const void*, std::size_t);
}

namespace memprobe::guard {
namespace {

std::atomic<unsigned> failure_rate = 0;
std::mutex failure_mutex;
std::mt19937_64 failure_random;
std::vector<unsigned char*> strangers_pages;

bool by_chance(unsigned one_in) {
  if (one_in == 0) return false;
  const std::lock_guard lock(failure_mutex);
  return failure_random() % one_in == 0;
}

int refuse(int error) {
  errno = error;
  return -1;
}

void* refuse_mapping(void* target, std::size_t bytes, int error) {
  if (target != nullptr && by_chance(2) && munmap(target, bytes) == 0 && by_chance(2)) {
    const auto page = static_cast<std::size_t>(getpagesize());
    if (__real_mmap(target, page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) ==
        target) {
      const std::lock_guard lock(failure_mutex);
      strangers_pages.push_back(static_cast<unsigned char*>(std::memset(target, FailingCalls::kStrangersByte, page)));
    }
  }
  errno = error;
  return MAP_FAILED;
}

}  // namespace

FailingCalls::FailingCalls(unsigned one_in, std::uint64_t seed) {
  failure_random.seed(seed);
  strangers_pages.clear();
  failure_rate = one_in;
}

FailingCalls::~FailingCalls() { failure_rate = 0; }

std::vector<unsigned char*> FailingCalls::strangers() { return strangers_pages; }

extern "C" {

void* __wrap_mmap(void* address, std::size_t bytes, int protection, int flags, int fd, off_t offset) {
  if (address == nullptr || !by_chance(failure_rate)) return __real_mmap(address, bytes, protection, flags, fd, offset);
  return refuse_mapping((flags & MAP_FIXED) != 0 ? address : nullptr, bytes, ENOMEM);
}

void* __wrap_mremap(void* address, std::size_t bytes, std::size_t new_bytes, int flags, void* target) {
  return by_chance(failure_rate) ? refuse_mapping(target, new_bytes, EFAULT)
                                 : __real_mremap(address, bytes, new_bytes, flags, target);
}

int __wrap_mprotect(void* address, std::size_t bytes, int protection) {
  if (!by_chance(failure_rate)) return __real_mprotect(address, bytes, protection);
  if (by_chance(2)) __real_mprotect(address, 1, protection);
  return refuse(ENOMEM);
}

int __wrap_madvise(void* address, std::size_t bytes, int advice) {
  return by_chance(failure_rate) ? refuse(EAGAIN) : __real_madvise(address, bytes, advice);
}

int __wrap_munlock(const void* address, std::size_t bytes) {
  return by_chance(failure_rate) ? refuse(ENOMEM) : __real_munlock(address, bytes);
}

}  // extern "C"

}  // namespace memprobe::guard
// NOLINTEND(bugprone-reserved-identifier)

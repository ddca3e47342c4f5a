#pragma once

// The tests are linked so that the guard heap's system calls on pages come here first.

#include <cstdint>
#include <vector>

namespace memprobe::guard {

/// While one of these lives, about one call in `one_in` fails, in the ways that the manual and Linux's source allow:
/// mprotect may stop half way, and mmap and mremap may unmap a fixed target first.
class FailingCalls {
 public:
  /// 0 makes none fail.
  FailingCalls(unsigned one_in, std::uint64_t seed);
  FailingCalls(const FailingCalls&) = delete;
  FailingCalls& operator=(const FailingCalls&) = delete;
  ~FailingCalls();

  /// Some of the holes are taken at once by a stranger, as another thread's mmap might. It fills a page with this.
  static constexpr unsigned char kStrangersByte = 0xab;
  static std::vector<unsigned char*> strangers();
};

}  // namespace memprobe::guard

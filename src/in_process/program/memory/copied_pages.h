#pragma once

// A forked process copies each inherited page that it writes to, as Python does when it counts a reference. That
// allocates nothing, so the kernel is asked which pages are no longer shared.

#include "in_process/guard/address_space.h"
#include "in_process/program/memory/history.h"

namespace memprobe::guard {

/// How many forks lie between the start of the program and this process.
inline constinit std::uint32_t fork_depth = 0;

class PageMap {
 public:
  PageMap();
  PageMap(const PageMap&) = delete;
  PageMap& operator=(const PageMap&) = delete;
  ~PageMap();

  [[nodiscard]] bool is_open() const { return file_ >= 0; }
  /// The bytes of the range's pages that no other process maps.
  [[nodiscard]] std::int64_t unshared_bytes(AddressRange range) const;

 private:
  int file_;
};

/// Brings the copied bytes of each site up to date, as often as fits into a small share of the time. It looks at
/// Python's arenas and at the samples of small blocks. The caller holds `history_mutex`.
void count_copied_pages();

}  // namespace memprobe::guard

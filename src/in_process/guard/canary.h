#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "in_process/guard/platform.h"
#include "memprobe/guard.h"

namespace memprobe::guard {

/// As a float, 0x01010101 is so small that `+=` changes it; a large value would absorb the sum. The other placement
/// uses another byte, so that writing a 1 is seen too.
constexpr unsigned char canary_byte(Placement placement) {
  return placement == Placement::against_next_page ? 0x01 : 0x02;
}

/// The accessible bytes around a block.
struct Slack {
  std::uintptr_t begin = 0;
  std::uintptr_t block_begin = 0;
  std::uintptr_t block_end = 0;
  std::uintptr_t end = 0;
  unsigned char canary = 0;

  void paint() const {
    std::memset(bytes_at(begin), canary, block_begin - begin);
    std::memset(bytes_at(block_end), canary, end - block_end);
  }

  [[nodiscard]] Slack within(std::size_t bytes) const {
    return {std::max(begin, block_begin - bytes), block_begin, block_end, std::min(end, block_end + bytes), canary};
  }

  /// The first overwritten byte after the block, else the first before it, else 0.
  [[nodiscard]] std::uintptr_t damage() const {
    const std::uintptr_t after = first_changed(block_end, end);
    return after != 0 ? after : first_changed(begin, block_begin);
  }

 private:
  [[nodiscard]] std::uintptr_t first_changed(std::uintptr_t from, std::uintptr_t to) const {
    if (from == to) return 0;
    if (*bytes_at(from) == canary && std::memcmp(bytes_at(from), bytes_at(from + 1), to - from - 1) == 0) return 0;
    while (from < to - 1 && *bytes_at(from) == canary) ++from;
    return from;
  }
};

}  // namespace memprobe::guard

#pragma once

#include <atomic>
#include <cstdlib>

#include "memprobe/guard.h"

namespace memprobe {

/// A run on the heap of an outside tool, which has put its own malloc in the platform's place.
struct ToolRun {
  bool begin(const GuardRun& run) {
    asked = run;
    refused_bytes = 0;
    return active = true;
  }

  GuardStats end() {
    active = false;
    return {};
  }

  /// Aligned as LibTorch aligns it; the tool knows its size to the byte.
  void* allocate_tensor(std::size_t size_bytes) {
    void* block = nullptr;
    if (size_bytes > asked.max_live_bytes || posix_memalign(&block, 64, size_bytes) != 0) refused_bytes = size_bytes;
    return block;
  }

  GuardRun asked;
  std::atomic<bool> active = false;
  std::atomic<std::uint64_t> refused_bytes = 0;
};

// HeapApi's functions have no argument that could carry this state.
inline constinit ToolRun tool_run;

}  // namespace memprobe

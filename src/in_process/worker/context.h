#pragma once

#include <functional>

#include "in_process/worker/cuda/gpu.h"
#include "in_process/worker/heaps/heap.h"
#include "in_process/worker/libtorch.h"
#include "memprobe/evidence.h"

namespace memprobe {

/// What a child has at hand to run a case.
struct Context {
  Heap heap;
  const LibTorch* torch = nullptr;  ///< null for work that needs none
  std::function<void(const Message&)> send;
  Gpu* gpu = nullptr;               ///< null on the CPU
  std::size_t band_bytes = 0;       ///< on each side of an input on the GPU
  bool counts_threads = false;      ///< so memprobe must start none of its own
  bool copies_are_watched = false;  ///< so memprobe must copy only what has been written

  [[nodiscard]] int device() const { return gpu != nullptr ? gpu->index() : adapter::kHost; }
};

}  // namespace memprobe

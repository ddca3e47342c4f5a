#pragma once

#include <functional>

#include "in_process/worker/cuda/gpu.h"
#include "in_process/worker/device/back_end.h"
#include "in_process/worker/heaps/heap.h"
#include "in_process/worker/libtorch.h"
#include "memprobe/evidence.h"

namespace memprobe {

/// What a child has at hand to run a case.
struct Context {
  Heap heap;
  const LibTorch* torch = nullptr;  ///< null for work that needs none
  std::function<void(const Message&)> send;
  Accelerator* accelerator = nullptr;  ///< null on the CPU; otherwise one of the next two
  Gpu* gpu = nullptr;
  BackEnd* back_end = nullptr;
  std::size_t band_bytes = 0;       ///< on each side of a tensor on the device
  bool counts_threads = false;      ///< so memprobe must start none of its own
  bool copies_are_watched = false;  ///< so memprobe must copy only what has been written

  [[nodiscard]] int device() const { return accelerator != nullptr ? accelerator->index() : adapter::kHost; }
};

}  // namespace memprobe

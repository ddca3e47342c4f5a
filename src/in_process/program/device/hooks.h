#pragma once

// What the library in a program hears of its device memory. Each library that links hooks.cpp defines all but the
// first.

#include <cstddef>
#include <cstdint>

#include "common/layouts/torch_layout.h"

namespace memprobe::guard {

/// The function of the CUDA runtime that `caller` would have reached without this library, or null.
void* runtime_function(const char* name, const void* caller);

/// The CUDA runtime has given out a block, so its context is current.
void on_device_allocation(const void* caller);

struct DeviceUse {
  std::uint16_t device;         ///< a `c10::Device`
  std::int64_t reserved_bytes;  ///< that the caching allocator has taken of it

  [[nodiscard]] bool is_cuda() const { return (device & 0xffU) == torch_layout::kCudaDevice; }
};

/// PyTorch's caching allocator has given out a block, or with a negative size has taken it back.
void on_cached_device_tensor(const void* block, std::int64_t bytes, DeviceUse use);
/// It is about to raise `CUDA out of memory`.
void on_device_refusal(std::int64_t bytes, DeviceUse use);

/// The CUDA runtime has given out page-locked host memory, or is about to have it back.
void on_pinned_block(const void* block, std::size_t bytes);
void on_unpinned_block(const void* block);
void on_resized_device_storage();
/// It has locked the pages of a block that the program had allocated.
void on_registered_block(const void* block);

}  // namespace memprobe::guard

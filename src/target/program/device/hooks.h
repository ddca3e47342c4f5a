#pragma once

// What the library in a program hears of its device memory. Each library that links hooks.cpp defines the last two.

#include <cstdint>

namespace memprobe::guard {

/// The function of the CUDA runtime that `caller` would have reached without this library, or null.
void* runtime_function(const char* name, const void* caller);

/// The CUDA runtime has given out a block, so its context is current.
void on_device_allocation(const void* caller);

/// PyTorch's caching allocator has given out a block, or with a negative size has taken it back.
void on_cached_device_tensor(const void* block, std::int64_t bytes);

}  // namespace memprobe::guard

#pragma once

// Sends each allocation to the guarded heap or the platform. Blocks go back by their address, whatever the mode.

#include <cstddef>

#include "in_process/guard/platform.h"

namespace memprobe::guard {

/// These set errno as malloc does.
void* allocate(const Allocation& allocation);
void* reallocate(void* block, std::size_t size_bytes, const void* caller);
void release(void* block, Family family, const void* caller);
std::size_t usable_size(void* block);

/// This library links no C++ runtime, so that LibTorch can bring its own. This borrows a function of that, or is null.
void* cxx_runtime_function(const char* name);

}  // namespace memprobe::guard

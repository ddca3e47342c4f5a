#pragma once

// Follows resident memory that grows though nothing is allocated.

#include <cstdint>

namespace memprobe::guard {

/// Resident memory that lies neither in malloc's heap nor in a counted mapping: static arrays, stacks, and what was
/// mapped without the C library. Only its changes mean anything, and it has none unless the allocator tells its size.
std::int64_t unaccounted_bytes();

/// Recounts the pools and, if the process has grown, its other pages. It takes the allocator's locks, so the caller
/// holds none.
void look_at_pages();

}  // namespace memprobe::guard

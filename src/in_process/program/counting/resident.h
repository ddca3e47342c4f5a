#pragma once

// What the kernel says of the pages that this process has been given.

#include <cstdint>

#include "in_process/guard/address_space.h"

namespace memprobe::guard {

/// Without pages that a file backs. Negative when it cannot be read.
std::int64_t own_resident_bytes();

struct ResidentStatus {
  std::int64_t highest_bytes;
  std::int64_t anonymous_bytes;  ///< it has had at least this much without files
};

ResidentStatus resident_status();

/// Those in a range of whole pages. Of a very large reserve only the start is looked at. It is 0 on a kernel that calls
/// every page resident, as gVisor does.
std::int64_t touched_bytes(AddressRange pages);

/// While this stays the same, no new page has been touched.
std::int64_t page_faults();

/// Resident memory that lies neither in malloc's heap nor in a counted mapping: static arrays, stacks, and what was
/// mapped without the C library. Only its changes mean anything, and it has none unless the allocator tells its size.
std::int64_t unaccounted_bytes();

/// Recounts the pools and, if the process has grown, its other pages. It takes the allocator's locks, so the caller
/// holds none.
void look_at_pages();

}  // namespace memprobe::guard

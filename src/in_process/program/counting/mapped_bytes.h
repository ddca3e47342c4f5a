#pragma once

// Memory that bypasses malloc: Python's arenas for small objects, shared memory, libraries' own pools, and the pages of
// a file that writing has copied.

#include "in_process/program/counting/mapped_files.h"
#include "in_process/program/runtime/libraries.h"

namespace memprobe::guard {

/// `caller` is the library that makes the call. The platform's allocator has its blocks counted one by one, and may
/// call under a lock of its own, which a fork takes after ours.
bool counts_mappings_of(const LibraryInfo& caller);

void count_new_mapping(AddressRange pages, const MapRequest& request, const LibraryInfo& caller);
/// Returns the last counted mapping that the pages were part of. Another thread may map the same pages as soon as they
/// are gone, so they are counted first.
std::optional<Mapped> count_unmapped(AddressRange pages);
/// For System V's shared memory, which is detached by its address alone.
void count_detached(std::uintptr_t address);
/// For pages that `mremap` has moved, or has failed to.
void count_remapped(AddressRange pages, Mapped earlier);
/// For pages that are about to be given back to the system, and stay mapped.
void count_discarded(AddressRange pages);

}  // namespace memprobe::guard

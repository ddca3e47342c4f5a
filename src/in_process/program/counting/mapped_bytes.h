#pragma once

// Memory that bypasses malloc: Python's arenas for small objects, tensors in shared memory, and libraries' own pools.

#include "in_process/program/counting/state.h"
#include "in_process/program/runtime/libraries.h"

namespace memprobe::guard {

/// `caller` is the library that makes the call. The platform's allocator has its blocks counted one by one, and may
/// call under a lock of its own, which a fork takes after ours.
bool counts_mappings_of(const LibraryInfo& caller);

void count_new_mapping(AddressRange pages, int protection, int flags, const LibraryInfo& caller);
/// Returns the last counted mapping that the pages were part of. Another thread may map the same pages as soon as they
/// are gone, so they are counted first.
std::optional<Mapped> count_unmapped(AddressRange pages);
/// For pages that `mremap` has moved, or has failed to.
void count_remapped(AddressRange pages, Mapped earlier);
/// For pages that are about to be given back to the system, and stay mapped.
void count_discarded(AddressRange pages);
/// For a moment at which the peak may end. It recounts as often as fits into a small share of the time.
void recount_for_peak();

/// Touching a page calls nothing, so this asks the kernel about each mapping of that size or above.
void recount_mappings(Counts& counts, MappingSize least);
std::span<Mapped> mapped_within(Counts& counts, AddressRange pages);

}  // namespace memprobe::guard

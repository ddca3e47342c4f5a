#pragma once

// Memory that bypasses malloc: Python's arenas for small objects, tensors in shared memory, and libraries' own pools.

#include <optional>

#include "target/guard/address_space.h"
#include "target/program/memory/copied_pages.h"
#include "target/program/runtime/libraries.h"

namespace memprobe::guard {

bool counts_mappings();

/// `caller` is the library that asked for the mapping.
void count_new_mapping(AddressRange pages, int protection, int flags, const LibraryInfo& caller);

/// Returns the site, which may be null, of the last counted mapping that the pages were part of. Another thread may map
/// the same pages as soon as they are gone, so they are counted first.
std::optional<CountedSite*> count_unmapped(AddressRange pages);

/// For pages that `mremap` has moved, or has failed to.
void count_mapped(AddressRange pages, CountedSite* site, bool is_arena = false);

/// The caller holds `history_mutex`.
void count_copied_arenas(const PageMap& page_map);

}  // namespace memprobe::guard

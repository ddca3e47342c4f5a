#pragma once

// Memory that bypasses malloc: Python's arenas for small objects, tensors in shared memory, and libraries' own pools.

#include <optional>

#include "memprobe/role.h"
#include "in_process/guard/address_space.h"
#include "in_process/program/memory/copied_pages.h"
#include "in_process/program/runtime/libraries.h"

namespace memprobe::guard {

/// How much of a mapping is live.
enum class MappingSize : std::uint8_t {
  arena,  ///< all: Python fills it as soon as it has made it
  piece,  ///< all for growth, which it then shows at once; and what was touched for the peak
  pool,   ///< what was touched
};

struct MappingUse {
  CountedSite* site;  ///< may be null
  MappingSize size;
  bool is_private;
  bool is_pythons;
  Role role;
  TestTag tag;
};

bool counts_mappings();

/// `caller` is the library that asked for the mapping.
void count_new_mapping(AddressRange pages, int protection, int flags, const LibraryInfo& caller);

/// Returns the use of the last counted mapping that the pages were part of. Another thread may map the same pages as
/// soon as they are gone, so they are counted first.
std::optional<MappingUse> count_unmapped(AddressRange pages);

/// For pages that `mremap` has moved, or has failed to.
void count_remapped(AddressRange pages, MappingUse use);

/// For pages that are about to be given back to the system, and stay mapped.
void count_discarded(AddressRange pages);

/// For a tensor that may lie in shared memory, and that is a parameter or an optimizer's state.
void give_mapping_role(const void* block, Role role);

/// For a moment at which the peak may end. It recounts as often as fits into a small share of the time.
void recount_for_peak();

// For the rest, the caller holds `history_mutex`.

/// Touching a page calls nothing, so this asks the kernel about each mapping of that size or above.
void recount_mappings(MappingSize least);
std::int64_t touched_private_bytes();
void visit_counted_mappings(void (*visit)(const LiveBlock&));

void count_copied_arenas(const PageMap& page_map);

}  // namespace memprobe::guard

#pragma once

// The bytes that are alive for each site.

#include "in_process/program/counting/state.h"

namespace memprobe::guard {

enum class SiteStacks : std::uint8_t {
  both,
  both_if_room,  ///< a compiler gets little room, so that enough is left for the program's own work
  none,
  native,  ///< for a pool that is made during an import, whose line says nothing of what fills it
};

/// Takes the stacks of the call that this thread is making.
SiteKey current_site_key(BlockKind kind, SiteStacks stacks, Space space = kHostSpace);

/// Calls that there is no room for share a site without stacks. `kNoSite` if there is no memory for even that.
std::uint32_t number_of_site(Counts& counts, SiteKey key);
/// For a line by itself, without a block.
std::uint32_t site_of_line(Counts& counts, std::uint32_t python_stack);
/// Tells the supervisor of the site, unless it knows it.
void describe_site(Counts& counts, std::uint32_t site);

/// Counts a change of a block at its site, in its role and for its test. `untouched` bytes count only as growth.
void count_at_site(Counts& counts, const LiveBlock& block, std::int64_t bytes, std::int64_t blocks,
                   std::int64_t untouched = 0);

/// For the kinds that stand beside a site, and are counted anew each time.
void add_bytes_beside(Counts& counts, std::uint32_t site, BlockKind kind, std::int64_t bytes);
void clear_bytes_of(Counts& counts, BlockKind kind);

}  // namespace memprobe::guard

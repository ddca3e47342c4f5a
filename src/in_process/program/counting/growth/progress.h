#pragma once

// A process's progress is counted in allocations, and stands still in start-up code.

#include "in_process/program/counting/sites.h"

namespace memprobe::guard {

/// A fixed stride would meet the same allocation of a loop each time.
inline std::uint64_t random_below(std::uint64_t power_of_two) {
  this_thread.random = this_thread.random * 6364136223846793005 + 1442695040888963407;
  return (this_thread.random >> 24U) & (power_of_two - 1);
}

inline constexpr std::size_t kLargeBlockBytes = std::size_t{1} << 20U;

/// Counts an allocation as progress, and says whether it may be given a site.
bool count_progress(BlockKind kind, std::uint64_t bytes);
/// The stacks that such a site needs.
SiteStacks stacks_for(std::uint64_t bytes);

}  // namespace memprobe::guard

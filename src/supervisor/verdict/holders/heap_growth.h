#pragma once

// Which holders grew steadily over several looks at one process.

#include "memprobe/heap.h"

namespace memprobe {

/// With fewer, the sizes of requests in flight would too often rise by chance.
inline constexpr std::size_t kLeastWatchLooks = 6;

struct TimedHeap {
  double seconds = 0;
  Heap heap;
  double duration_seconds = 0;
};

struct SteadyRise {
  std::int64_t bytes = 0;
  double seconds = 0;
};

enum class GrowthCause : std::uint8_t {
  leak,
  bounded,    ///< a cache that will be full before it takes much more
  in_a_call,  ///< the blocks that a library's running function makes larger, or an unfinished expression
  levelled,   ///< it has stopped
};

struct HolderGrowth {
  HeapHolder row;  ///< the one of that holder's that grew most
  SteadyRise rise;
  GrowthCause cause = GrowthCause::leak;
};

/// The largest first.
std::vector<HolderGrowth> growing_holders(const std::vector<TimedHeap>& looks);
/// Of what no holder explains, with what malloc keeps.
std::optional<SteadyRise> unexplained_growth(const std::vector<TimedHeap>& looks);

}  // namespace memprobe

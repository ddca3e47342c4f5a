#pragma once

// The caches in LibTorch whose bounds are known. Until they are full they grow just as a leak does, so their entries
// are counted.

#include <string>

#include "common/base/text.h"
#include "memprobe/finding.h"
#include "supervisor/verdict/growth/memory_history.h"

namespace memprobe {

struct BoundedCache {
  std::string name;
  std::string setting;  ///< the environment variable that limits it
  std::int64_t capacity = 0;
  std::int64_t entries = 0;  ///< an estimate, as are the sizes
  std::int64_t live_bytes = 0;
  std::int64_t touched_bytes = 0;
};

/// Of an entry of the environment.
bool is_cache_setting(const std::string& variable);

bool fills_bounded_cache(const Stack& stack);

/// Takes out of the history what each such cache gained until it was full, and returns those that the run filled or was
/// filling. Much growth of their sites after that stays. `stacks` are by site, and `environment` is the process's.
std::vector<BoundedCache> take_out_bounded_caches(MemoryHistory& history, const std::map<std::uint32_t, Stack>& stacks,
                                                  const Words& environment);

}  // namespace memprobe

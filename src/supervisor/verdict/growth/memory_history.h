#pragma once

// What one process held over its run, in flat memory.

#include <cstdint>
#include <map>
#include <vector>

#include "memprobe/memory_span.h"

namespace memprobe {

/// One value for each span.
using Levels = std::vector<std::int64_t>;

struct SiteHistory {
  BlockKind kind = BlockKind::block;
  RawStack stack;
  std::uint32_t python_stack = 0;  ///< its number among those of the job, or 0
  std::int64_t block_bytes = 0;
  Levels least_bytes;
  std::int64_t latest_bytes = 0;  ///< its level in the next span, unless that changes
};

struct MemoryHistory {
  std::vector<MemorySpan> spans;
  std::uint64_t span_progress = kFirstSpanProgress;
  std::map<std::uint32_t, SiteHistory> sites;
  std::vector<SiteGain> gains;  ///< at the latest high, which may have come after the last span
  double gains_seconds = 0;

  /// Takes each site's `latest_bytes` with it. At `kMaxMemorySpans`, each two spans become one.
  void add(const MemorySpan& span);
  /// Its tensors on GPUs, as if they were all its live memory; or all but them.
  [[nodiscard]] MemoryHistory part(bool on_gpu) const;
};

}  // namespace memprobe

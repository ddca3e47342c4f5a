#pragma once

// Tells a leak from start-up, a cache and fragmentation, in a program that has no marks for its steps.

#include <optional>

#include "supervisor/verdict/memory_history.h"

namespace memprobe {

/// Bytes, by the id of a site.
using SiteBytes = std::map<std::uint32_t, std::int64_t>;

std::int64_t total_of(const SiteBytes& sites);

struct Rise {
  std::int64_t bytes = 0;
  double seconds = 0;
  double steps = 0;  ///< 0 where they cannot be told
};

struct MemoryTrend {
  bool long_enough = false;      ///< it repeated its work often enough to be judged
  bool unclear = false;          ///< it grew until the end, but not for long enough to tell a leak
  SiteBytes climbing;            ///< the sites of that
  std::optional<Rise> live;      ///< a steady rise that lasts as long as the work does
  SiteBytes growing;             ///< the sites of that rise
  SiteBytes cached;              ///< those that grew for a while, and stopped
  std::optional<Rise> resident;  ///< a steady rise of resident memory, beyond that of live memory
  bool fragmented = false;       ///< that rise is far beyond all that is alive
  SiteBytes filling;  ///< in place of that: the sites of large blocks that explain it, as they are filled bit by bit
  std::optional<Rise> unaccounted;  ///< in place of that one, if it lies outside malloc's heap and all counted mappings
};

/// What a forked process has copied of each inherited site, if it copied much of that bit by bit; else nothing. A
/// healthy one copies in a step or two, as its first full collection does.
SiteBytes steady_copying(const MemoryHistory& history, std::int64_t tolerance_bytes);

/// Of several steady rises, one of over `tolerance_bytes` is preferred.
MemoryTrend trend_of(const MemoryHistory& history, std::int64_t tolerance_bytes);

}  // namespace memprobe

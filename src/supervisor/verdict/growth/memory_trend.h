#pragma once

// Tells a leak from start-up, a cache and fragmentation, in a program that has no marks for its steps. This is the one
// judge of a program's growth. Each rise names the rule that found it.

#include <optional>

#include "supervisor/verdict/growth/course.h"

namespace memprobe {

struct MemoryTrend {
  bool long_enough = false;            ///< it repeated its work often enough to be judged
  std::optional<GrowthBasis> unclear;  ///< it grew until the end, but not for long enough to tell a leak
  SiteBytes climbing;                  ///< the sites of that
  std::optional<Rise> live;            ///< a steady rise that lasts as long as the work does
  SiteBytes growing;                   ///< the sites of that rise
  std::optional<Rise> late;            ///< of other work at the end of the run, which was still rising
  SiteBytes kept_late;                 ///< the sites of that
  SiteBytes cached;                    ///< those that grew for a while, and stopped
  std::optional<Rise> resident;        ///< a steady rise of resident memory, beyond that of live memory
  bool fragmented = false;             ///< that rise is far beyond all that is alive
  SiteBytes filling;  ///< in place of that: the sites of large blocks that explain it, as they are filled bit by bit
  std::optional<Rise> unaccounted;  ///< in place of that one, if it lies outside malloc's heap and all counted mappings
};

/// Of several steady rises, one of over `tolerance_bytes` is preferred.
MemoryTrend trend_of(const MemoryHistory& history, std::int64_t tolerance_bytes);

/// The sites that the same rules would name if their growth went on, with how much they have grown.
SiteBytes sites_growing_so_far(const MemoryHistory& history);

/// What a forked process has copied of each inherited site, if it copied much of that bit by bit; else nothing. A
/// healthy one copies in a step or two, as its first full collection does.
SiteBytes steady_copying(const MemoryHistory& history, std::int64_t tolerance_bytes);

}  // namespace memprobe

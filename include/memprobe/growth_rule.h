#pragma once

#include <array>
#include <cstdint>

namespace memprobe {

/// docs/leaks.md says what each asks for.
enum class GrowthRule : std::uint8_t {
  steady_rise,
  recent_rise,
  doubling,
  filling_pool,
  outside_malloc,
  resident_beyond_live,
  late_work,
  piling_processes,
  growing_helper,
  piling_segments,
  // These only say that a run was too short.
  rise_in_new_work,
  late_climb,
  one_call,
  replaced_blocks,
};

inline constexpr std::array kGrowthRuleNames{
    "steady-rise",          "recent-rise", "doubling",         "filling-pool",   "outside-malloc",
    "resident-beyond-live", "late-work",   "piling-processes", "growing-helper", "piling-segments",
    "rise-in-new-work",     "late-climb",  "one-call",         "replaced-blocks"};

/// The rule that decided, and the part of the run that it went by, in seconds since the start.
struct GrowthBasis {
  GrowthRule rule = GrowthRule::steady_rise;
  double from_seconds = 0;
  double to_seconds = 0;
};

}  // namespace memprobe

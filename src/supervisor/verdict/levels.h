#pragma once

// The shapes that the bytes of one site take over a run.

#include "supervisor/verdict/memory_history.h"

namespace memprobe {

/// Below this there are too few samples for a site to show a shape.
inline constexpr auto kWellSampledBytes = static_cast<std::int64_t>(32 * kSampleBytes);

/// Takes out of `live` what a site allocated in one step, such as a thread's buffer. That is no growth itself, and
/// would make a rise that has ended seem to go on.
void leave_out_lone_step(const Levels& site, Levels& live);

/// Takes out of both what the site gathers and drops before `end`, as in each epoch, and as much again after that. What
/// is left is what it keeps for good.
void leave_out_sawtooth(Levels& site, Levels& live, std::size_t end);

/// What the site has lately gained for good, if it was still gaining at `end`, steadily or in steps; else 0.
std::int64_t late_climb(const Levels& site, std::size_t end);

}  // namespace memprobe

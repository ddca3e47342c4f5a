#pragma once

// Under `--peak`, the live bytes over time, and the highest moment of each line with what the large sites held then. A
// saving lowers the peak only as far as the highest of those moments that it leaves. Both take flat memory.

#include "in_process/program/counting/state.h"

namespace memprobe::guard {

inline constexpr std::size_t kMostSiteLevels = 256;

/// Remembers a site that holds enough to matter to a saving.
void note_if_large(Counts& counts, std::uint32_t site);
/// Returns how many it has written.
std::size_t list_large_sites(Counts& counts, Space space, std::span<SiteLevel> into);

/// Of two points that lie too close, the higher stays.
void add_time_point(Counts& counts, Space space, std::int64_t nanoseconds, Phase phase);
std::span<const TimePoint> time_points(Counts& counts, Space space);

/// For after a block has been counted.
void note_moment(Counts& counts, Space space, std::int64_t block_bytes);
/// For before a fall. Touching a mapping raises the live bytes with no new block, and that high limits a saving too.
void note_moment_of_touches(Counts& counts);
std::uint32_t changed_moments(Counts& counts, Space space);
void write_changed_moments(Counts& counts, Space space);

void release_history(PeakOfSpace& peak);

}  // namespace memprobe::guard

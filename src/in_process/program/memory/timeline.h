#pragma once

// This process's live bytes over time, in flat memory. The caller holds `history_mutex`.

#include <span>

#include "memprobe/peak_record.h"

namespace memprobe::guard {

/// Of two points that lie too close, the higher stays.
void add_time_point(Space space, const TimePoint& point);
std::span<const TimePoint> time_points(Space space);
void forget_time_points();

}  // namespace memprobe::guard

#pragma once

#include <vector>

#include "common/base/text.h"
#include "memprobe/report.h"

namespace memprobe {

/// One line of bars for live memory and one for resident memory, on one scale. None for a curve without points.
Words curve_lines(const std::vector<MemoryPoint>& curve);

}  // namespace memprobe

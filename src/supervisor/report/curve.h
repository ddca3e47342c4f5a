#pragma once

#include <vector>

#include "common/base/text.h"
#include "memprobe/report.h"

namespace memprobe {

/// One line of bars each for the live and the resident memory of the process, on one scale, and one for a job of
/// several processes at the same moments. None for a curve without points.
Words curve_lines(const MemoryCurves& curves);

}  // namespace memprobe

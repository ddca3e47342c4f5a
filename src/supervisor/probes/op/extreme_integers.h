#pragma once

#include "memprobe/report.h"
#include "memprobe/request.h"

namespace memprobe {

/// In an integer tensor, `some-inf` stands for the dtype's least and greatest values among small ones. This puts the
/// values of a small tensor into the result's title, and names the extremes of a large one there.
void show_extreme_integers(const Program& program, Result& result);

}  // namespace memprobe

#pragma once

#include "supervisor/verdict/case.h"
#include "supervisor/verdict/observation.h"

namespace memprobe {

/// Fails when heap bytes, mappings, descriptors or threads grow steadily.
void judge_leak(const Work& work, const Observation& observation, Result& result);

}  // namespace memprobe

#pragma once

#include "supervisor/verdict/case.h"
#include "supervisor/verdict/observation.h"

namespace memprobe {

/// Lists the detectors, and turns the worker's evidence, if it arrived, into findings and notes.
void judge_operator(const Work& work, const Observation& seen, Result& result);

}  // namespace memprobe

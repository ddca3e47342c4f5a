// Runs of a case that look for what its usual ones cannot show. Each may cost the worker its child.
#pragma once

#include "runner/worker.h"

namespace memprobe {

/// After a clean case on the guard heap: finds a read between the end of a malloc block and the next aligned address.
void look_into_slack(Worker& worker, OperatorRequest request, Limits limits, double case_seconds, Observation& seen);

/// ASan ends a call at its fault, so this lets the call finish once, to learn which output the tensor becomes.
void name_overrun_tensor(Worker& worker, OperatorRequest request, const Limits& limits, Observation& seen);

}  // namespace memprobe

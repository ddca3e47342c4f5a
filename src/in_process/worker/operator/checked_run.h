#pragma once

#include "in_process/worker/context.h"
#include "memprobe/request.h"

namespace memprobe {

/// Runs the program with its blocks against the page after them and then the page before, and more often if the
/// outputs differ. Memory faults do not come back from here: the fault handler reports them as they happen.
OperatorEvidence run_checked(const Context& context, const OperatorRequest& request);

}  // namespace memprobe

#pragma once

#include "in_process/worker/context.h"
#include "memprobe/request.h"

namespace memprobe {

/// Runs the program again and again with fresh inputs, and records what the process holds in between. It goes on past
/// the iterations asked for until any growth is clearly steady or over, and then traces where the blocks come from.
LeakEvidence run_leak(const Context& context, const LeakRequest& request);

}  // namespace memprobe

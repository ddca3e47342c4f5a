#pragma once

// A helper, or an evaluation at the end of a long run, may keep much in too few steps to end a span. So each new high
// is told by itself.

#include "in_process/program/counting/state.h"

namespace memprobe::guard {

/// For after a block that has a site. Says whether it has written anything, which it does ever more rarely.
bool write_gains_if_due(Counts& counts);

}  // namespace memprobe::guard

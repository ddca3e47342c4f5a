#pragma once

// A helper may keep much in so few steps that it never ends a span. The supervisor sees it grow from outside, and this
// tells it where.

#include "in_process/program/counting/state.h"

namespace memprobe::guard {

/// For after a block that has a site. Says whether it has written anything, which it does ever more rarely.
bool write_gains_if_due(Counts& counts);

}  // namespace memprobe::guard

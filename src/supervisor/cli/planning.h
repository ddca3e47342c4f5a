#pragma once

#include "supervisor/cli/options.h"

namespace memprobe {

/// The planner of the invocation's probe. The invocation must outlive it.
Planner planner_for(const Invocation& invocation);

}  // namespace memprobe

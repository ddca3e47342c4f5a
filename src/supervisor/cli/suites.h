#pragma once

#include <string>

#include "supervisor/cli/options.h"

namespace memprobe {

/// The built-in suite of `check`, as a plan. With `with_gpus`, it has lines of its own for `--device cuda`.
std::string suite_plan(Level level, bool with_gpus);

}  // namespace memprobe

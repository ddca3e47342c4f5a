#pragma once

#include <string>

#include "common/base/text.h"

#include "supervisor/cli/options.h"

namespace memprobe {

/// The built-in suite of `check`, as a plan, with lines of their own for these types of device.
std::string suite_plan(Level level, const Words& device_types);

}  // namespace memprobe

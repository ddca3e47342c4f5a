#pragma once

#include <string>

#include "memprobe/report.h"

namespace memprobe {

/// A suite for each probe and a test case for each result, named by its id. A rejected call counts as skipped.
std::string format_junit(const Report& report);

}  // namespace memprobe

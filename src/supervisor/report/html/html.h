#pragma once

#include <string>

#include "memprobe/report.h"

namespace memprobe {

/// One page: the findings by their kind, the curves of memory, the other results and the platform.
std::string format_html(const Report& report);

}  // namespace memprobe

#pragma once

#include <string>

#include "memprobe/report.h"

namespace memprobe {

/// The last line of the text: "1 failed, 7 passed in 0.3 s (torch 2.13.0, guard pages)".
std::string format_summary(const Report& report);

}  // namespace memprobe

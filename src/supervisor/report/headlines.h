#pragma once

#include <string>

#include "memprobe/report.h"

namespace memprobe {

/// The verdicts and main figures of a report that has gone to a file, in a few lines.
std::string format_headlines(const Report& report);

}  // namespace memprobe

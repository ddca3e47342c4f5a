#pragma once

#include <string>

#include "memprobe/report.h"

namespace memprobe {

/// The report as docs/report.schema.json defines it. Bytes that are not UTF-8 become U+FFFD.
std::string format_json(const Report& report);

}  // namespace memprobe

#pragma once

#include <string>

#include "memprobe/report.h"

namespace memprobe {

/// The report as docs/report.schema.json defines it. Bytes that are not UTF-8 become U+FFFD.
std::string format_json(const Report& report);

/// One line of JSON Lines: the result, with what identifies its run.
std::string format_json_line(const Report& report, const Result& result);
std::string format_json_lines(const Report& report);

}  // namespace memprobe

#pragma once

#include <string>

#include "memprobe/report.h"

namespace memprobe {

/// Reads the report of one run, in JSON or JSON Lines, from a file or `-`. Throws a UsageError that says where a fault
/// is.
Report read_saved_report(const std::string& path);
Report parse_saved_report(std::string_view bytes);

/// Throws a UsageError unless this version can read it.
void require_known_schema(const Json& schema);

}  // namespace memprobe

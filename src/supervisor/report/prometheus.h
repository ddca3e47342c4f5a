#pragma once

#include <string>

#include "memprobe/report.h"

namespace memprobe {

/// Gauges for node_exporter's textfile collector. No label holds a case or a host, so the number of series stays small.
/// node_exporter serves only one of equal series, so each has the file's name as a label.
std::string format_prometheus(const Report& report, const std::string& file_name);

}  // namespace memprobe

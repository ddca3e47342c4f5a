#pragma once

#include <string>

#include "memprobe/report.h"

namespace memprobe {

/// Gauges for node_exporter's textfile collector. No label holds a case or a host, so the number of series stays small.
std::string format_prometheus(const Report& report);

}  // namespace memprobe

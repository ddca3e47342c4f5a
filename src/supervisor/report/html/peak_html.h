#pragma once

#include "memprobe/report.h"
#include "supervisor/report/html/html_page.h"

namespace memprobe {

/// Memory over time by role and by process, flame graphs of the peak, and its sites with their changes.
void add_peak_sections(pugi::xml_node body, const Result& result, const Peak& peak);

}  // namespace memprobe

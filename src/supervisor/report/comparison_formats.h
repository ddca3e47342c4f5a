#pragma once

#include <string>

#include "supervisor/fleet/comparison.h"

namespace memprobe {

/// The largest group, then each odd one with the results and platform facts that set it apart.
std::string format_comparison_text(const Comparison& comparison);
std::string format_comparison_json(const Comparison& comparison);
std::string format_comparison_html(const Comparison& comparison);

}  // namespace memprobe

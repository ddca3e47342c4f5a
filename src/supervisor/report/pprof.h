#pragma once

#include "memprobe/report.h"

namespace memprobe {

/// A gzipped `profile.proto` with what was live at each peak, what each holder of `inspect` has, and what has leaked.
std::string format_pprof(const Report& report);

}  // namespace memprobe

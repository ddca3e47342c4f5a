#pragma once

#include "memprobe/report.h"
#include "supervisor/verdict/observation.h"

namespace memprobe {

/// Adds the findings, notes, metrics and curve of `--leaks`.
void add_memory_findings(const ProgramReport& seen, std::int64_t tolerance_bytes, Result& result);

/// Why those processes give no verdict.
std::optional<Trouble> obstacle_in_memory(const ProgramReport& seen);

}  // namespace memprobe

#pragma once

#include "memprobe/report.h"
#include "supervisor/verdict/case.h"
#include "supervisor/verdict/observation.h"

namespace memprobe {

/// Adds the peak, its findings and its notes. The result must have the job's metrics.
void add_peak_findings(const ProgramRequest& asked, const ProgramReport& seen, Result& result);

}  // namespace memprobe

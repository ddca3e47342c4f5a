#pragma once

#include "memprobe/report.h"
#include "supervisor/verdict/case.h"
#include "supervisor/verdict/observation.h"

namespace memprobe {

/// Adds the peak, its findings and its notes. The result must have the job's metrics.
void add_peak_findings(const ProgramRequest& asked, const ProgramReport& seen, Result& result);
/// For a result that has its peak and its metrics.
void judge_job_budget(std::int64_t budget_bytes, Result& result);

}  // namespace memprobe

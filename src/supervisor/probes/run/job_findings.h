#pragma once

#include "memprobe/report.h"
#include "supervisor/verdict/observation.h"

namespace memprobe {

/// What no process shows by its own live bytes: pages that forked processes copy, shared memory and descriptors.
void add_job_findings(const ProgramReport& seen, Result& result);

}  // namespace memprobe

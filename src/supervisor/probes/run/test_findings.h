#pragma once

#include "memprobe/report.h"
#include "supervisor/verdict/observation.h"

namespace memprobe {

/// For each of pytest's tests that is still above its limit without what libraries keep for themselves.
void add_test_findings(const ProgramReport& seen, Result& result);

}  // namespace memprobe

#pragma once

#include <vector>

#include "supervisor/verdict/observation.h"

namespace memprobe {

Finding finding_for(const ProgramFault& seen);

/// One finding for each cause, in the order in which they first showed. Faults that are not the program's are left out.
/// `second_run` holds those of the other side, under `--side both`.
std::vector<Finding> program_findings(const std::vector<ProgramFault>& faults,
                                      const std::vector<ProgramFault>& second_run);

}  // namespace memprobe

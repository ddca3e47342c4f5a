#pragma once

#include <vector>

#include "supervisor/verdict/observation.h"

namespace memprobe {

/// One finding for each cause, in the order in which they first showed. Faults that are not the program's are left out.
std::vector<Finding> program_findings(const std::vector<ProgramFault>& faults);

}  // namespace memprobe

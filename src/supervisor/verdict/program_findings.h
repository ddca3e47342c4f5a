#pragma once

#include <vector>

#include "supervisor/verdict/observation.h"

namespace memprobe {

/// Equal for faults that one bug would explain. A fault in an extension is one bug, whichever lines call it. Any other
/// is a bug of the line, in Python or in C++.
std::string cause_in_program(const Finding& finding);
std::string cause_of(const ProgramFault& fault);

/// One finding for each cause, in the order in which they first showed. Faults that are not the program's are left out.
/// `second_run` holds those of the other side, under `--side both`.
std::vector<Finding> program_findings(const std::vector<ProgramFault>& faults,
                                      const std::vector<ProgramFault>& second_run);

}  // namespace memprobe

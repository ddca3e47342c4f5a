#pragma once

#include "supervisor/program/program_task.h"

namespace memprobe {

/// Runs a job on the simulated GPU as often as it takes to tell whether it fits. Throws CannotCheck.
std::unique_ptr<Task> start_fit(const ProgramRequest& request, Symbolizer& symbolizer);

}  // namespace memprobe

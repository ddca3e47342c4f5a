#pragma once

#include "supervisor/program/program_task.h"

namespace memprobe {

/// Runs a program once for each side, and gives one observation of both. Throws CannotCheck.
std::unique_ptr<Task> start_both_sides(const ProgramRequest& request, Symbolizer& symbolizer, News news);

}  // namespace memprobe

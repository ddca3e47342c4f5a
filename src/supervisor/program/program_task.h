#pragma once

#include <memory>

#include "supervisor/process/task.h"

namespace memprobe {

/// Starts a whole program with the guard heap preloaded. Throws CannotCheck.
std::unique_ptr<Task> start_program(const ProgramRequest& request, Symbolizer& symbolizer, News news);

}  // namespace memprobe

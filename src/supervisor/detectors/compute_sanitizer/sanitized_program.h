#pragma once

#include <memory>

#include "supervisor/process/task.h"

namespace memprobe {

/// Starts a whole program under compute-sanitizer. Throws CannotCheck.
std::unique_ptr<Task> start_sanitized_program(const ProgramRequest& request, News news);

}  // namespace memprobe

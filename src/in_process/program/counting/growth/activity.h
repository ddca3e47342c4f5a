#pragma once

#include "in_process/program/counting/state.h"

namespace memprobe::guard {

/// What a thread with that stack is doing. It counts how often it has seen a stack.
Activity activity_in(Counts& counts, std::uint32_t python_stack);

bool is_backward_pass(std::uint32_t python_stack);

}  // namespace memprobe::guard

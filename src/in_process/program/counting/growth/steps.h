#pragma once

// A program does not mark its steps. But where they are alike, each makes the same tensors at the same lines.

#include "in_process/program/counting/state.h"

namespace memprobe::guard {

/// For each tensor outside start-up code. It needs no lock.
void note_tensor_of_step(std::uint64_t bytes);

std::int64_t tensors_so_far();

/// The length of the sequence of tensors that the process has lately repeated, or 0.
std::int64_t tensors_per_step(History& history);

void forget_steps();

}  // namespace memprobe::guard

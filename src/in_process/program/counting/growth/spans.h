#pragma once

// Cuts a run into spans of equal progress, which go to the supervisor as they end.

#include "in_process/program/counting/state.h"

namespace memprobe::guard {

/// How much progress one call of `add_progress` stands for. It grows with the run, so a long one costs next to nothing.
std::uint64_t progress_per_tick(const Counts& counts);
/// `work` identifies the code that is running. It leaves a note in `this_thread` when a span ends.
void add_progress(Counts& counts, std::uint64_t work, bool in_constructor);
/// For when tensors are made outside any `__init__`. If most work so far was below one, that was loading after all, and
/// the history begins anew.
void forget_finished_constructor(Counts& counts);
void restart_history(Counts& counts);

}  // namespace memprobe::guard

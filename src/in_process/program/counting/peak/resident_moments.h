#pragma once

// Under `--peak`, what the kernel counts is set beside the live bytes at two moments: the live peak, and the one at
// which most was resident.

#include "in_process/program/counting/state.h"

namespace memprobe::guard {

/// For a moment at which a peak may end. It recounts the mappings and asks the kernel, as often as fits into a small
/// share of the time. It goes beyond that at a new peak, and where the caller `insists`. The caller holds no lock, and
/// is doing `OwnWork`.
void measure_moment(bool insists);
/// The same, where no new block follows to record the moment.
void before_fall(bool insists);
/// For after a block that has a site. A peak may also end by many small frees.
void watch_for_end_of_peak(Counts& counts);
/// Only the mappings.
void recount_if_due();

/// The written pages of the loaded libraries, and the main thread's stack.
std::int64_t static_bytes(Counts& counts, bool insists);

void write_resident_moments(Counts& counts);

}  // namespace memprobe::guard

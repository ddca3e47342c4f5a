#pragma once

// A forked process copies each inherited page that it writes to, as Python does when it counts a reference. That
// allocates nothing, so the kernel is asked which pages are no longer shared.

#include "in_process/program/counting/state.h"

namespace memprobe::guard {

/// Brings the copied bytes of each site up to date, as often as fits into a small share of the time. It looks at
/// Python's arenas and at the samples of small blocks.
void count_copied_pages(Counts& counts);

}  // namespace memprobe::guard

// The worker's side of `--sanitizer valgrind`. Faults go to valgrind's log, which the supervisor reads.
#pragma once

#include "in_process/worker/heaps/heap.h"

namespace memprobe {

/// From here on valgrind reports only while an operator runs. Throws CannotCheck unless this process is under memcheck.
Heap start_valgrind_heap();

}  // namespace memprobe

// The worker's side of `--sanitizer asan`. The worker is not instrumented: it finds the preloaded runtime by name, and
// turns each of its reports into a FaultRecord.
#pragma once

#include "in_process/worker/heaps/heap.h"

namespace memprobe {

/// Throws CannotCheck when the runtime is not loaded.
Heap start_asan_heap();

}  // namespace memprobe

// The worker's side of `--sanitizer asan`. The worker is not instrumented: it finds the preloaded runtime by name, and
// turns each of its reports into a FaultRecord.
#pragma once

#include "memprobe/guard.h"

namespace memprobe {

/// Throws CannotCheck when the runtime is not loaded.
const HeapApi& start_asan_heap();

/// Whether ASan reports a read of the address. The report goes no further.
bool asan_catches_read(const void* address);

}  // namespace memprobe

#pragma once

// Silence counts only from a detector that has just caught something in this process. Both functions plant faults in
// blocks from malloc, `operator new` and LibTorch's allocator, and throw CannotCheck when one goes unseen.

#include "in_process/worker/context.h"

namespace memprobe {

void prove_heap_watch(const Context& context);
/// The ledger must have begun.
void prove_ledger(const Context& context);

}  // namespace memprobe

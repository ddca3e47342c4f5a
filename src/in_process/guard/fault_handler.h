#pragma once

// Turns whatever goes wrong in this process into a FaultRecord. After sending one, the thread waits until the
// supervisor has read the process's memory map. A fault on a guard page is then stepped over, so that the call can
// finish and show which output the block became; any other fault ends the process.

#include "in_process/guard/signals.h"
#include "memprobe/guard.h"

namespace memprobe {

/// `heap` is null in a worker that has no guard heap, and so links this handler itself.
void install_fault_handler(int fault_socket, const HeapQueries* heap);

/// Reports an overwritten canary or a bad free. It returns when the process may go on.
void report_heap_fault(FaultKind kind, std::uintptr_t address, const BlockRecord& block);

/// Reports a fault that a sanitizer found on this thread, and ends the process.
[[noreturn]] void report_last_fault(FaultRecord record);

}  // namespace memprobe

#pragma once

// Turns whatever goes wrong in this process into a FaultRecord. After sending one, the thread waits until the
// supervisor has read the process's memory map. A fault on a guard page is then stepped over, so that the call can
// finish and show which output the block became; any other fault ends the process.

#include "memprobe/guard.h"

namespace memprobe {

/// `guard` is null when the guard heap is not loaded.
void install_fault_handler(int fault_socket, const GuardApi* guard);

/// Reports a fault that a sanitizer found on this thread, and ends the process.
[[noreturn]] void report_last_fault(FaultRecord record);

/// Whether reading the address raises a fault that the handler sees. Nothing is reported.
bool read_faults(const void* address);

}  // namespace memprobe

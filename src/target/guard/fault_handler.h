#pragma once

// Turns whatever goes wrong in this process into a FaultRecord. After sending one, the thread waits until the
// supervisor has read the process's memory map. A fault on a guard page is then stepped over, so that the call can
// finish and show which output the block became; any other fault ends the process.

#include "memprobe/guard.h"

namespace memprobe {

/// What the handler asks of the guard heap. All are signal-safe.
struct HeapQueries {
  /// The block that `address` is in or nearest to.
  bool (*find_block)(std::uintptr_t address, BlockRecord&);
  /// Opens a closed page, so that the access can be retried.
  bool (*open_page)(std::uintptr_t address, bool writable);
  /// The address that this thread is giving back to the platform's allocator right now, or 0.
  std::uintptr_t (*address_being_freed)();
  std::uint64_t (*refused_bytes)();
};

/// `heap` is null in a worker that has no guard heap, and so links this handler itself.
void install_fault_handler(int fault_socket, const HeapQueries* heap);

/// Reports an overwritten canary or a bad free. It returns when the process may go on.
void report_heap_fault(FaultKind kind, std::uintptr_t address, const BlockRecord& block);

/// Reports a fault that a sanitizer found on this thread, and ends the process.
[[noreturn]] void report_last_fault(FaultRecord record);

/// Whether reading the address raises a fault that the handler sees. Nothing is reported.
bool read_faults(const void* address);

}  // namespace memprobe

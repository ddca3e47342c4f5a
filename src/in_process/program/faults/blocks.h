#pragma once

// Places a program's blocks on the guard heap, and decides which get guard pages when those run short.

#include "in_process/guard/guarded_heap.h"
#include "in_process/guard/platform.h"
#include "in_process/program/runtime/libraries.h"

namespace memprobe::guard {

/// `library` is the caller's, and null for a tensor. Returns null when there is no memory.
void* allocate_guarded(Allocation allocation, LibraryInfo* library);
/// False when the block is not the guard heap's.
bool release_guarded(void* block, Family family, const void* caller);

/// The guard heap's fault handler. It keeps a fault until the heap's lock is released.
void on_heap_fault(FaultKind kind, std::uintptr_t address, const BlockRecord& block);
/// Looks for overwritten canaries beside the blocks that have not been freed.
void check_live_blocks();

}  // namespace memprobe::guard

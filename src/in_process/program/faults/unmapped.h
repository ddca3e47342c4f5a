#pragma once

// The next mapping usually takes the address that the last one gave up, and a tensor that outlived its mapping then
// reads someone else's data without a fault. So a range that the program unmaps is kept closed for a while.

#include <pthread.h>

#include "in_process/guard/address_space.h"
#include "in_process/program/runtime/guarded.h"
#include "in_process/program/runtime/libraries.h"

namespace memprobe::guard {

/// Whether this thread's mappings are the program's own, in a process that looks for faults.
bool closes_unmapped_ranges();

/// `caller` is the library that asked for the mapping.
void note_mapping(AddressRange range, int flags, const LibraryInfo& caller);
/// For a range that has just been unmapped.
void keep_closed(AddressRange range);

/// Unmaps the closed ranges that overlap this one, as the program is about to ask for it or about it. Says whether
/// there were any.
bool give_back(AddressRange range);
inline bool give_back_all() { return give_back({0, UINTPTR_MAX}); }

/// The closed range that holds the address. Signal-safe.
bool find_unmapped(std::uintptr_t address, BlockRecord& record);

BoundedMutex& unmapped_mutex();

}  // namespace memprobe::guard

#pragma once

// Silence counts only from a detector that has just caught something in this process.

#include <array>

#include "memprobe/guard.h"

namespace memprobe {

/// Large enough to span two pages, and a multiple of every allocator's usual alignment.
inline constexpr std::size_t kProofBlockBytes = 4096 + 64;

/// malloc and `operator new`, as a library that is loaded into this process finds them. Only the first call
/// takes the loader's lock.
std::array<BlockSource, 2> runtime_sources();

/// Reads beside a block from the source, and from it once it is freed. `catches_read` says whether the detector
/// objects. Returns how the detector failed, or null. `while_allocating` may be null.
const char* plant_faults(bool (*catches_read)(const void*), const BlockSource& source, Placement placement,
                         void (*while_allocating)(bool on));

/// Plants those faults for each source, in a run for each placement.
ProofFailure prove_heap(const HeapApi& heap, bool (*catches_read)(const void*), const BlockSource* tensors);

}  // namespace memprobe

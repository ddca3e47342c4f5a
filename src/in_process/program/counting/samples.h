#pragma once

// While the library counts, blocks come from the platform's allocator. All are counted, and a sample of them gets
// stacks.

#include <bit>

#include "in_process/guard/proof.h"
#include "in_process/program/counting/growth/progress.h"
#include "in_process/program/counting/pauses.h"

namespace memprobe::guard {

/// Both take null. A block is counted as freed before the platform has it back. One that `was_moved` by realloc is
/// still at its old place for its owner, so that is no moment to look at the process.
void count_allocated(void* block, const void* caller, bool was_moved = false);
void count_freed(void* block);

/// Calls LibTorch's function, and counts its block as a tensor wherever that comes from.
void* allocate_counted_tensor(void* (*allocate)(std::size_t), std::size_t size_bytes);
/// For a tensor that did not come from malloc, such as one that the driver has pinned. The second takes any address,
/// and returns what was known of it.
void count_foreign_tensor(const void* block, ForeignTensor tensor, bool may_wait);
ForeignTensor count_freed_foreign_tensor(const void* block);

/// A negative size is that of a block which was freed. The caller must pass the result on to `after_new_block`, once
/// the device's allocator has let go of its lock.
NewBlock count_device_tensor(Space space, const void* block, std::int64_t bytes);

/// Null unless the block is a tensor that has a site.
Sample* tensor_sample(Counts& counts, std::uintptr_t block);
/// False for nearly all addresses at which no sample starts.
bool may_be_sampled(std::uintptr_t block);

/// Visits all large samples and some of the others, with the bytes that each then stands for.
template <typename Visit>
void look_at_samples(Counts& counts, Visit visit) {
  /// Asking the kernel about a sample costs a system call.
  constexpr std::size_t kMostLookedAt = 1024;
  const std::size_t one_in = std::bit_ceil(counts.samples.size() / kMostLookedAt + 1);
  counts.samples.for_each([&](std::uintptr_t block, const Sample& sample) {
    if (sample.size >= kLargeBlockBytes) return visit(sample, sample.bytes);
    if (mix(0, block) % one_in == 0) visit(sample, sample.bytes * static_cast<std::int64_t>(one_in));
  });
}

/// Takes a block from the source and gives it back. Returns what went uncounted, or null.
const char* prove_counting(const BlockSource& source, BlockKind kind);

}  // namespace memprobe::guard

#pragma once

// Under `run --leaks`, blocks come from the platform's allocator. All are counted, and a sample of them gets stacks.

#include <optional>

#include "memprobe/guard.h"
#include "memprobe/role.h"
#include "in_process/guard/platform.h"
#include "in_process/program/memory/copied_pages.h"

namespace memprobe::guard {

/// Set once a tensor has come from elsewhere than malloc, as they do from LibTorch's mimalloc on Arm.
inline constinit std::atomic<bool> libtorch_has_own_allocator = false;

/// Calls LibTorch's function, and counts its block as a tensor wherever that comes from.
void* allocate_counted_tensor(void* (*allocate)(std::size_t), std::size_t size_bytes);
/// For before LibTorch's function has the block back. One from malloc is left to `count_freed`.
void count_freed_tensor(void* block);

/// Both take null. A block is counted as freed before the platform has it back.
void count_allocated(void* block, const void* caller);
void count_freed(void* block);

// These four take any address, and know only the tensors that have a site.

std::optional<Role> role_of(const void* block);
/// It keeps a role that comes earlier in the list.
void give_role(const void* block, Role role);
/// A tensor is an activation for as long as a graph has saved it more often than released it.
void count_saved(const void* block, int times);
void count_used_by_backward(const void* block);

/// A negative size is that of a block which was freed. Returns its site, or null.
const CountedSite* count_device_tensor(Space space, const void* block, std::int64_t bytes);
/// For a tensor that did not come from malloc, such as one that the driver has pinned. The second returns the size, or
/// 0.
void count_foreign_tensor(const void* block, std::size_t bytes);
std::size_t count_freed_foreign_tensor(const void* block);

/// For after a block that has a site: it may be time to look for holders, or to tell of the peak.
void look_at_peak(const void* block, const CountedSite& site);

/// Counts an allocation as progress, and says whether it may be given a site.
bool count_progress(BlockKind kind, std::uint64_t bytes);
/// The site of that allocation, or null.
CountedSite* current_counted_site(BlockKind kind, std::uint64_t bytes);

/// False for nearly all addresses at which no sample starts.
bool may_be_sampled(const void* block);

/// For these three, the caller holds `history_mutex`.
void visit_sampled_blocks(void (*visit)(const LiveBlock&));
void count_copied_samples(const PageMap& page_map);
/// Returns an estimate of what has not been touched of all live blocks.
std::int64_t count_unfilled_samples();

/// Takes a block from the source and gives it back. Returns what went uncounted, or null.
const char* prove_counting(const BlockSource& source, BlockKind kind);

/// Until this is called, the process makes no progress and takes no stacks.
void begin_history();

}  // namespace memprobe::guard

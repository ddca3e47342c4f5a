#pragma once

// Under `run --leaks`, blocks come from the platform's allocator. All are counted, and a sample of them gets stacks.

#include "memprobe/guard.h"
#include "target/guard/platform.h"
#include "target/program/memory/copied_pages.h"

namespace memprobe::guard {

/// Set when this thread's next block is a tensor. Counting that block clears it, as LibTorch may throw.
inline constinit thread_local bool making_tensor = false;

/// Both take null. A block is counted as freed before the platform has it back.
void count_allocated(void* block);
void count_freed(void* block);

/// A negative size is that of a block which was freed.
void count_device_tensor(const void* block, std::int64_t bytes);

/// Counts an allocation as progress, and says whether it may be given a site.
bool count_progress(BlockKind kind);
/// The site of that allocation, or null.
CountedSite* current_counted_site(BlockKind kind);

/// The caller holds `history_mutex`.
void count_copied_samples(const PageMap& page_map);

/// Takes a block from the source and gives it back. Returns what went uncounted, or null.
const char* prove_counting(const BlockSource& source, BlockKind kind);

/// Until this is called, the process makes no progress and takes no stacks.
void begin_history();

}  // namespace memprobe::guard

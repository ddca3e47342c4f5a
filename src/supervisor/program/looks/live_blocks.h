#pragma once

#include "memprobe/live_block.h"
#include "supervisor/heap/memory_image.h"

namespace memprobe {

/// Copies the samples and the mappings of a process out of its memory, in the order of their addresses. `tables` is the
/// address of its BlockTables.
std::vector<LiveBlock> read_live_blocks(const heap::MemoryImage& image, std::uint64_t tables);

}  // namespace memprobe

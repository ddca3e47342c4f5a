#pragma once

#include "memprobe/live_block.h"
#include "supervisor/heap/image/memory_image.h"

namespace memprobe {

/// Copies the samples and the mappings of a process out of its memory, in the order of their addresses. `tables` is the
/// address of its BlockTables.
std::vector<LiveBlock> read_live_blocks(const heap::MemoryImage& image, std::uint64_t tables);

/// Null if none of them has that address.
const LiveBlock* block_around(const std::vector<LiveBlock>& blocks, std::uint64_t address);

}  // namespace memprobe

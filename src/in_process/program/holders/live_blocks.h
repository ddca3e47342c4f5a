#pragma once

// The counted blocks of the sites that a walk asks about, and the objects that hold them.

#include <span>

#include "memprobe/walk_record.h"
#include "in_process/program/memory/history.h"

namespace memprobe::guard {

struct HeldBlock {
  LiveBlock block;
  std::int64_t used_bytes;
  std::uint32_t holder;  ///< the first walked object that has it, or none
  std::uint32_t owner;   ///< this and the next as for a WalkedObject
  std::uint8_t through;

  [[nodiscard]] HoldingKind kind() const;
};

/// For these two, the caller holds `history_mutex`. The blocks have a site.
void visit_live_blocks(void (*visit)(const LiveBlock&));
/// False when there is no memory for them.
bool copy_live_blocks(bool (*is_wanted)(const LiveBlock&));

/// False for nearly all objects that stand for no such bytes.
bool may_be_sampled_object(std::uintptr_t object);

/// False for a block that no graph was seen to save.
bool may_be_saved(std::uintptr_t block);

/// For after a walk, and again after each further one. The objects in Python's arenas are sampled as blocks are, and
/// are among the result.
std::span<HeldBlock> find_holders_of_blocks();

void forget_live_blocks();

}  // namespace memprobe::guard

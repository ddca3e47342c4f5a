#pragma once

#include "memprobe/live_block.h"
#include "supervisor/heap/walk.h"
#include "supervisor/verdict/layers/modules.h"

namespace memprobe {

/// Names the modules that a finished walk has met, and tells which of the blocks are their parameters and state.
KnownModels models_in(heap::HeapWalk& walk, const std::vector<LiveBlock>& blocks);

}  // namespace memprobe

#pragma once

#include "supervisor/heap/graph.h"

namespace memprobe::heap {

/// Whether deleting a variable would free at once all that only it leads to, and run no code: none of those objects has
/// a finalizer or a weak reference, and they form no cycle.
bool is_freed_quietly(HeapObjects heap, const ObjectGraph& graph, std::uint32_t owner);

}  // namespace memprobe::heap

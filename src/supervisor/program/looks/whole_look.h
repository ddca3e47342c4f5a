#pragma once

#include "supervisor/program/looks/look.h"

namespace memprobe {

/// A look at all that a process holds. Throws UnknownLayout.
LookResult look_at_whole_heap(const heap::MemoryImage& image, const LookRequest& request, const heap::Pace& keep_going);

}  // namespace memprobe

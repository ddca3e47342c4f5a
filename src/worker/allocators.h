#pragma once

#include "memprobe/request.h"
#include "worker/context.h"

namespace memprobe {

/// Keeps `samples` blocks of the allocator alive at once, and looks at their addresses.
AlignEvidence sample_allocator(const Context& context, const AlignRequest& request);

}  // namespace memprobe

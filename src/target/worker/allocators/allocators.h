#pragma once

#include "memprobe/request.h"
#include "target/worker/context.h"

namespace memprobe {

/// Keeps `samples` blocks of the allocator alive at once, and looks at their addresses.
AlignEvidence sample_allocator(const Context& context, const AlignRequest& request);

void count_sample(std::uint64_t address, const AlignRequest& request, AlignEvidence& evidence);

}  // namespace memprobe

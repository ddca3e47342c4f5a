#pragma once

#include "common/base/files.h"
#include "in_process/worker/context.h"
#include "memprobe/request.h"

namespace memprobe {

/// Keeps `samples` blocks of the allocator alive at once, and looks at their addresses.
AlignEvidence sample_allocator(const Context& context, const AlignRequest& request);

/// Compares the blocks with the file once all are loaded, so that blocks which overlap show too.
std::optional<std::uint64_t> first_wrong_byte(const UniqueFd& file, const std::vector<std::byte*>& blocks,
                                              const AlignRequest& request);

void count_sample(std::uint64_t address, const AlignRequest& request, AlignEvidence& evidence);

}  // namespace memprobe

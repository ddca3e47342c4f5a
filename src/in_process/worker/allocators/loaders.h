#pragma once

#include "in_process/worker/context.h"
#include "memprobe/request.h"

namespace memprobe {

/// Keeps `samples` segments from one of ExecuTorch's loaders alive at once, and looks at their addresses and bytes.
AlignEvidence sample_loader(const Context& context, const AlignRequest& request);

}  // namespace memprobe

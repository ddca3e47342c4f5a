#pragma once

// `align` and `pin` on a GPU.

#include "in_process/worker/context.h"
#include "memprobe/request.h"

namespace memprobe {

AlignEvidence sample_gpu_allocator(const Context& context, const AlignRequest& request);

/// Pins host memory, asks the driver what it is, and sends a pattern to the device and back through it.
GpuPinEvidence pin_for_gpu(const Context& context, const LockRequest& request);

}  // namespace memprobe

#pragma once

// `align` and `pin` on a back end.

#include "in_process/worker/context.h"
#include "memprobe/request.h"

namespace memprobe {

AlignEvidence sample_back_end_allocator(const Context& context, const AlignRequest& request);

/// Takes pinned memory from the back end, asks it what that is, and sends a pattern to the device and back through it.
GpuPinEvidence pin_for_back_end(const Context& context, const LockRequest& request);

/// Calls `copy_` in both directions, at awkward sizes, offsets and strides, and looks at all of each target's storage.
CopyEvidence check_copies(const Context& context, const LockRequest& request);

}  // namespace memprobe

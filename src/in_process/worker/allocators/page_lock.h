#pragma once

#include "memprobe/evidence.h"
#include "memprobe/request.h"

namespace memprobe {

/// Locks and unlocks fresh pages, and reads the kernel's accounting at each step. It first gives up CAP_IPC_LOCK for
/// good, so that root meets the limit that everyone else's jobs do.
LockEvidence lock_pages(const LockRequest& request);

}  // namespace memprobe

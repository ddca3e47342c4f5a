#pragma once

#include "probes/case.h"
#include "probes/observation.h"
#include "runner/torch_install.h"

namespace memprobe {

/// Sends the batch through the pin function in the install's own Python. The timeout starts once its imports are done.
/// Throws CannotCheck.
Observation run_batch(const BatchRequest& request, const TorchInstall& torch, std::optional<int> gpu,
                      double timeout_seconds);

}  // namespace memprobe

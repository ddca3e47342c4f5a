#pragma once

#include "supervisor/libtorch/torch_install.h"
#include "supervisor/process/task.h"

namespace memprobe {

/// Throws CannotCheck for an install that has none.
std::string python_of(const TorchInstall& torch);

/// Sends the batch through the pin function in the install's own Python. The timeout starts once its imports are done.
/// Throws CannotCheck.
std::unique_ptr<Task> start_batch(const BatchRequest& request, const Limits& limits, const TorchInstall& torch,
                                  const std::string& device, const Words& modules, Symbolizer& symbolizer);

}  // namespace memprobe

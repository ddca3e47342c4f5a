#pragma once

#include <map>
#include <string>

#include "common/base/text.h"
#include "supervisor/libtorch/torch_install.h"

namespace memprobe {

/// What a PyTorch says of one type of device.
struct BackEndFacts {
  bool is_known = false;  ///< `torch.device` takes it
  bool is_own = false;    ///< this PyTorch was built for it, or a package has added it
  Words device_names;     ///< one for each device; it may be empty
  std::string failure;    ///< why it does not start
};

/// Whether it could have other devices than NVIDIA's, as far as its files tell.
bool may_have_back_end(const TorchInstall& torch, const Words& modules);

/// Its own types and the `wanted` ones, once the modules are imported. Python is asked once. Throws CannotCheck.
const std::map<std::string, BackEndFacts>& find_back_ends(const TorchInstall& torch, const Words& modules,
                                                          const Words& wanted);

/// Starts back_end.py.
Words back_end_command(const std::string& task, const TorchInstall& torch, const Words& modules,
                       const Words& wanted = {});

/// Whether PyTorch itself has the type, so that no package is needed to name it.
bool is_built_in_type(const std::string& type);

/// What the dispatcher calls the kernels for a type of device: `CUDA`, or `PrivateUse1`.
std::string dispatch_key_of(std::string type);

}  // namespace memprobe

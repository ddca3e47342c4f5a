#pragma once

#include <string_view>

#include "common/base/text.h"
#include "memprobe/tensor.h"

namespace memprobe {

/// The tensor that `FILE[:KEY][:MODIFIER]...` names, in a file of NumPy, safetensors or `torch.save`. The last takes a
/// Python: that of the first of `torches`, else the default LibTorch's. Throws UsageError, or CannotCheck without one.
TensorSpec read_tensor_file(std::string_view text, const Words& torches);

}  // namespace memprobe

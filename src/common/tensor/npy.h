#pragma once

#include <string_view>

#include "common/tensor/saved_tensors.h"

namespace memprobe {

bool is_npy(std::string_view content);

/// The one tensor in a NumPy `.npy` file, format versions 1 to 3. Only the header is read. Throws a UsageError when
/// that is damaged, or names a dtype that PyTorch lacks.
SavedTensors parse_npy(std::string_view content);

}  // namespace memprobe

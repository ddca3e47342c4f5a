#pragma once

#include <string_view>

#include "common/tensor/saved_tensors.h"

namespace memprobe {

bool is_safetensors(std::string_view content);

/// The tensors that the header of a `.safetensors` file lists. Throws a UsageError when it is damaged.
SavedTensors parse_safetensors(std::string_view content);

}  // namespace memprobe

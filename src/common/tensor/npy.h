#pragma once

#include <string>
#include <string_view>

#include "memprobe/tensor.h"

namespace memprobe {

/// The tensor in a NumPy `.npy` file, format versions 1 to 3, given the file's content. Only the header is read.
/// Throws a UsageError for another kind of file, a dtype that PyTorch lacks, or data that is cut short.
TensorSpec parse_npy(const std::string& path, std::string_view content);

}  // namespace memprobe

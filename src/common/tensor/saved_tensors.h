#pragma once

// What the readers of tensor files have in common.

#include <map>
#include <string>
#include <string_view>

#include "memprobe/tensor.h"

namespace memprobe {

struct SavedTensor {
  TensorSpec spec;   ///< without the file's path and its own key
  std::string flaw;  ///< why it cannot be used, if so
};

/// By key. A file that is nothing but a tensor has the empty key.
using SavedTensors = std::map<std::string, SavedTensor>;

/// The tensor that `[KEY][:MODIFIER]...` picks from a file of that size. A file of one tensor needs no key. Throws
/// UsageError.
TensorSpec pick_saved_tensor(const SavedTensors& tensors, std::string_view choice, std::uint64_t file_bytes);

std::uint64_t little_endian_number(std::string_view bytes);

}  // namespace memprobe

#pragma once

#include <optional>

#include "memprobe/evidence.h"
#include "memprobe/request.h"

namespace memprobe {

/// The first way in which `values` and `indices` are not a top-k of `input`. Ties may come in any order, and NaN ranks
/// above every number. The cost is linear in the input.
std::optional<Mismatch> check_topk(const TopkCheck& asked, TensorView input, TensorView values, TensorView indices);

}  // namespace memprobe

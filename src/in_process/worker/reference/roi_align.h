#pragma once

#include <optional>

#include "memprobe/evidence.h"
#include "memprobe/request.h"

namespace memprobe {

/// The first element of `output` that is further from the reference than rounding explains. `source` is the input, or
/// for `asked.backward` the gradient. The boxes must be finite and name an image of the batch.
std::optional<Mismatch> check_roi_align(const RoiAlignCheck& asked, const TensorView& source, const TensorView& boxes,
                                        const TensorView& output);

}  // namespace memprobe

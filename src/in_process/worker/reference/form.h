#pragma once

#include <optional>
#include <string>

#include "common/tensor/dtype.h"
#include "common/tensor/shape.h"
#include "memprobe/evidence.h"

namespace memprobe {

/// A mismatch unless the output called `name` has that dtype and shape.
inline std::optional<Mismatch> check_form(const std::string& name, const TensorView& output, Dtype dtype,
                                          const Shape& shape) {
  if (output.dtype == dtype && output.sizes == shape) return std::nullopt;
  return Mismatch{name, name + " is " + name_of(output.dtype) + " " + format_shape(output.sizes) + " instead of " +
                            name_of(dtype) + " " + format_shape(shape)};
}

}  // namespace memprobe

#pragma once

#include <cstdint>

#include "memprobe/tensor.h"

namespace memprobe {

double float8_value(Dtype dtype, std::uint8_t bits);
/// The nearest value, with ties to even. One that is too large becomes the largest, where the type has no infinity.
std::uint8_t float8_bits(Dtype dtype, double value);

template <Dtype kDtype>
struct Float8 {
  std::uint8_t bits = 0;

  Float8() = default;
  explicit Float8(double value) : bits(float8_bits(kDtype, value)) {}
  explicit operator double() const { return float8_value(kDtype, bits); }
};

}  // namespace memprobe

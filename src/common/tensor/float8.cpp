#include "common/tensor/float8.h"

#include <algorithm>
#include <cmath>

namespace memprobe {
namespace {

constexpr unsigned kSignBit = 0x80;

struct Float8Format {
  int fraction_bits;
  int bias;
  unsigned largest;  ///< the bits of the largest finite value
  unsigned nan;
  bool has_infinity = false;  ///< whose bits follow `largest`
};

Float8Format float8_format(Dtype dtype) {
  switch (dtype) {
    case Dtype::f8e5m2: return {2, 15, 0x7b, 0x7f, true};
    case Dtype::f8e4m3fn: return {3, 7, 0x7e, 0x7f};
    case Dtype::f8e5m2fnuz: return {2, 16, 0x7f, kSignBit};
    case Dtype::f8e4m3fnuz: return {3, 8, 0x7f, kSignBit};
    default: return {0, 127, 0xfe, 0xff};  // a power of two, with no sign and no zero
  }
}

}  // namespace

double float8_value(Dtype dtype, std::uint8_t bits) {
  const Float8Format format = float8_format(dtype);
  if (bits == format.nan) return NAN;
  if (format.fraction_bits == 0) return std::ldexp(1.0, bits - format.bias);
  const unsigned magnitude = bits & ~kSignBit;
  const int steps = 1 << format.fraction_bits;
  const int exponent = static_cast<int>(magnitude) / steps;
  double value = std::ldexp(static_cast<int>(magnitude) % steps + (exponent == 0 ? 0 : steps),
                            std::max(exponent, 1) - format.bias - format.fraction_bits);
  if (magnitude > format.largest) value = format.has_infinity && magnitude == format.largest + 1 ? INFINITY : NAN;
  return magnitude == bits ? value : -value;
}

std::uint8_t float8_bits(Dtype dtype, double value) {
  const Float8Format format = float8_format(dtype);
  if (std::isnan(value)) return static_cast<std::uint8_t>(format.nan);
  const int steps = 1 << format.fraction_bits;
  const int least_exponent = (format.fraction_bits == 0 ? 0 : 1) - format.bias;
  const int exponent = std::clamp(std::ilogb(value), least_exponent, 1000);
  const double rounded = std::nearbyint(std::ldexp(std::fabs(value), format.fraction_bits - exponent));
  const auto magnitude = static_cast<unsigned>(std::clamp((exponent + format.bias - 1) * steps + rounded, 0.0,
                                                          format.largest + (format.has_infinity ? 1.0 : 0.0)));
  const bool negative = std::signbit(value) && format.fraction_bits != 0 && (magnitude | kSignBit) != format.nan;
  return static_cast<std::uint8_t>(negative ? magnitude | kSignBit : magnitude);
}

}  // namespace memprobe

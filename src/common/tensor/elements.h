#pragma once

// Reading and writing tensor elements of any dtype, a run at a time. Addresses need no alignment.

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

#include "common/tensor/dtype.h"
#include "common/tensor/float8.h"
#include "memprobe/tensor.h"

namespace memprobe {

/// IEEE binary16. Conversions round to nearest, ties to even.
struct Half {
  std::uint16_t bits = 0;

  Half() = default;
  explicit Half(double value);
  explicit operator double() const;
};

struct BFloat16 {
  std::uint16_t bits = 0;

  BFloat16() = default;
  explicit BFloat16(double value);
  explicit operator double() const { return std::bit_cast<float>(static_cast<std::uint32_t>(bits) << 16U); }
};

/// Calls `visit` with a zero of the C++ type that one component of `dtype` is stored as.
template <typename Visit>
decltype(auto) with_stored_type(Dtype dtype, Visit&& visit) {
  switch (info(dtype).stored_as) {
    case Dtype::u8: return visit(std::uint8_t{});
    case Dtype::i8: return visit(std::int8_t{});
    case Dtype::i16: return visit(std::int16_t{});
    case Dtype::u16: return visit(std::uint16_t{});
    case Dtype::i32: return visit(std::int32_t{});
    case Dtype::u32: return visit(std::uint32_t{});
    case Dtype::i64: return visit(std::int64_t{});
    case Dtype::f16: return visit(Half{});
    case Dtype::bf16: return visit(BFloat16{});
    case Dtype::f8e4m3fn: return visit(Float8<Dtype::f8e4m3fn>{});
    case Dtype::f8e5m2: return visit(Float8<Dtype::f8e5m2>{});
    case Dtype::f8e4m3fnuz: return visit(Float8<Dtype::f8e4m3fnuz>{});
    case Dtype::f8e5m2fnuz: return visit(Float8<Dtype::f8e5m2fnuz>{});
    case Dtype::f8e8m0fnu: return visit(Float8<Dtype::f8e8m0fnu>{});
    case Dtype::f32: return visit(float{});
    default: return visit(double{});
  }
}

/// Stores `values` as the components of `dtype`, the first at `first` and the rest `stride_bytes` apart.
void store(Dtype dtype, std::span<const double> values, std::byte* first, std::int64_t stride_bytes);
void store(Dtype dtype, std::span<const std::int64_t> values, std::byte* first, std::int64_t stride_bytes);

void load(Dtype dtype, const std::byte* first, std::int64_t stride_bytes, std::span<double> values);
void load(Dtype dtype, const std::byte* first, std::int64_t stride_bytes, std::span<std::int64_t> values);

/// Every element of a real tensor, in row-major order. Quantized ones come as their stored integers.
template <typename T = double>
std::vector<T> load_all(const TensorView& tensor);

/// Copies each element to the same index of a tensor with other strides.
void copy_elements(const TensorView& from, std::size_t element_bytes, std::byte* to, const Shape& to_strides);

/// The nearest value that a floating dtype can hold.
double rounded_to(Dtype dtype, double value);

}  // namespace memprobe

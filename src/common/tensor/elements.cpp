#include "common/tensor/elements.h"

#include <algorithm>
#include <array>
#include <type_traits>

#include "common/base/vectorised.h"
#include "common/tensor/shape.h"

namespace memprobe {
namespace {

template <typename To, typename From>
To convert(From value) {
  if constexpr (std::is_arithmetic_v<To> && std::is_arithmetic_v<From>) {
    return static_cast<To>(value);
  } else {
    return static_cast<To>(static_cast<double>(value));
  }
}

/// Calls `step(i, byte_offset)` for a run. The dense case has a loop of its own so that it is vectorised.
template <typename Stored, typename Step>
void walk(std::size_t count, std::int64_t stride_bytes, Step step) {
  if (stride_bytes == sizeof(Stored)) {
    for (std::size_t i = 0; i < count; ++i) step(i, static_cast<std::int64_t>(i * sizeof(Stored)));
  } else {
    for (std::size_t i = 0; i < count; ++i) step(i, static_cast<std::int64_t>(i) * stride_bytes);
  }
}

template <typename From>
void store_run(Dtype dtype, std::span<const From> values, std::byte* first, std::int64_t stride_bytes) {
  with_stored_type(dtype, [&]<typename Stored>(Stored) {
    walk<Stored>(values.size(), stride_bytes, [values, first](std::size_t i, std::int64_t offset) {
      const auto element = convert<Stored>(values[i]);
      std::memcpy(first + offset, &element, sizeof element);
    });
  });
}

template <typename To>
void load_run(Dtype dtype, const std::byte* first, std::int64_t stride_bytes, std::span<To> values) {
  with_stored_type(dtype, [&]<typename Stored>(Stored) {
    walk<Stored>(values.size(), stride_bytes, [values, first](std::size_t i, std::int64_t offset) {
      Stored element;
      std::memcpy(static_cast<void*>(&element), first + offset, sizeof element);
      values[i] = convert<To>(element);
    });
  });
}

MEMPROBE_VECTORISED void store_reals(Dtype dtype, std::span<const double> values, std::byte* first,
                                     std::int64_t stride_bytes) {
  store_run(dtype, values, first, stride_bytes);
}

MEMPROBE_VECTORISED void load_reals(Dtype dtype, const std::byte* first, std::int64_t stride_bytes,
                                    std::span<double> values) {
  load_run(dtype, first, stride_bytes, values);
}

/// Drops the low `shift` bits, rounding to nearest and ties to even.
std::uint32_t shift_rounded(std::uint32_t bits, unsigned shift) {
  return (bits + (1U << (shift - 1)) - 1 + ((bits >> shift) & 1U)) >> shift;
}

}  // namespace

Half::Half(double value) {
  const float magnitude = std::fabs(static_cast<float>(value));
  std::uint32_t half = 0;
  if (std::isnan(magnitude)) {
    half = 0x7e00;
  } else if (magnitude >= 65520.0F) {
    half = 0x7c00;
  } else if (magnitude < 0x1p-14F) {
    half = static_cast<std::uint32_t>(std::nearbyint(magnitude * 0x1p24F));
  } else {
    half = shift_rounded(std::bit_cast<std::uint32_t>(magnitude) - ((127U - 15U) << 23U), 13);
  }
  bits = static_cast<std::uint16_t>(half | (std::signbit(value) ? 0x8000U : 0U));
}

Half::operator double() const {
  const std::uint32_t half = bits & 0x7fffU;
  double magnitude = half * 0x1p-24;
  if (half >= 0x7c00) {
    magnitude = half == 0x7c00 ? INFINITY : NAN;
  } else if (half >= 0x400) {
    magnitude = std::bit_cast<float>((half << 13U) + ((127U - 15U) << 23U));
  }
  return (bits & 0x8000U) != 0 ? -magnitude : magnitude;
}

BFloat16::BFloat16(double value)
    : bits(static_cast<std::uint16_t>(
          std::isnan(value) ? 0x7fc0 : shift_rounded(std::bit_cast<std::uint32_t>(static_cast<float>(value)), 16))) {}

void store(Dtype dtype, std::span<const double> values, std::byte* first, std::int64_t stride_bytes) {
  store_reals(dtype, values, first, stride_bytes);
}

void store(Dtype dtype, std::span<const std::int64_t> values, std::byte* first, std::int64_t stride_bytes) {
  store_run(dtype, values, first, stride_bytes);
}

void load(Dtype dtype, const std::byte* first, std::int64_t stride_bytes, std::span<double> values) {
  load_reals(dtype, first, stride_bytes, values);
}

void load(Dtype dtype, const std::byte* first, std::int64_t stride_bytes, std::span<std::int64_t> values) {
  load_run(dtype, first, stride_bytes, values);
}

template <typename T>
std::vector<T> load_all(const TensorView& tensor) {
  std::vector<T> values(static_cast<std::size_t>(element_count(tensor.sizes)));
  const auto bytes = static_cast<std::int64_t>(info(tensor.dtype).bytes);
  std::span<T> rest(values);
  for_each_run(tensor.sizes, tensor.strides, [&](std::int64_t offset, std::int64_t length, std::int64_t stride) {
    load(tensor.dtype, tensor.data + offset * bytes, stride * bytes, rest.first(static_cast<std::size_t>(length)));
    rest = rest.subspan(static_cast<std::size_t>(length));
  });
  return values;
}

template std::vector<double> load_all(const TensorView&);
template std::vector<std::int64_t> load_all(const TensorView&);

void copy_elements(const TensorView& from, std::size_t element_bytes, std::byte* to, const Shape& to_strides) {
  const auto bytes = static_cast<std::int64_t>(element_bytes);
  if (from.strides == to_strides) {
    return for_each_run(from.sizes, from.strides, [&](std::int64_t offset, std::int64_t length, std::int64_t stride) {
      const std::int64_t together = stride == 1 ? length : 1;
      for (std::int64_t i = 0; i < length; i += together)
        std::copy_n(from.data + (offset + i * stride) * bytes, together * bytes, to + (offset + i * stride) * bytes);
    });
  }
  OffsetWalk target(from.sizes, to_strides);
  for_each_offset(from.sizes, from.strides, [&](std::int64_t offset) {
    std::copy_n(from.data + offset * bytes, bytes, to + target.next() * bytes);
  });
}

double rounded_to(Dtype dtype, double value) {
  return with_stored_type(dtype, [&]<typename Stored>(Stored) { return convert<double>(convert<Stored>(value)); });
}

}  // namespace memprobe

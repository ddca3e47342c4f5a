#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "memprobe/tensor.h"

namespace memprobe {

inline constexpr std::size_t kMaxRank = 64;
/// Leaves room for the widest element and the sparsest layout, so that byte counts fit an int64.
inline constexpr std::uint64_t kMaxElements = std::uint64_t{1} << 57U;

/// `2x3`, `2X3`, `(2, 3)`, `[2,3]`, `2,3`, `7` or `scalar`. Throws UsageError, also when the element count overflows.
Shape parse_shape(std::string_view text);
/// `2x3,4x5` or `(2,3),(4,5)`. A bare `2,3` is one shape.
std::vector<Shape> parse_shapes(std::string_view text);
std::string format_shape(const Shape& shape);

/// Throws UsageError when the shape has too many dimensions or elements.
void validate_shape(const Shape& shape);
std::int64_t element_count(const Shape& shape);

bool is_sparse(Layout layout);
/// Whether a tensor of that rank can have the layout.
bool layout_fits(Layout layout, std::size_t rank);
/// The storage is as tight as the layout allows: it ends with the last element.
Geometry geometry_of(const Shape& shape, Layout layout);
Geometry geometry_of(const TensorSpec& spec);
/// From the first element to the end of the last. It saturates.
std::uint64_t span_of(const Shape& sizes, const Shape& strides);
/// Whether the tensor is dense, and lies in its storage in any other way than a new one does.
bool is_rearranged(const TensorSpec& spec);
/// The same values in that layout alone.
TensorSpec in_layout(TensorSpec spec, Layout layout);

/// For each index of `sizes` in row-major order, its product with `strides`. Both must outlive it.
class OffsetWalk {
 public:
  OffsetWalk(const Shape& sizes, const Shape& strides) : sizes_(sizes), strides_(strides), index_(sizes.size(), 0) {}

  std::int64_t next() {
    const std::int64_t current = offset_;
    for (std::size_t d = sizes_.size(); d-- > 0;) {
      offset_ += strides_[d];
      if (++index_[d] < sizes_[d]) break;
      offset_ -= strides_[d] * sizes_[d];
      index_[d] = 0;
    }
    return current;
  }

 private:
  const Shape& sizes_;
  const Shape& strides_;
  Shape index_;
  std::int64_t offset_ = 0;
};

template <typename Visit>
void for_each_offset(const Shape& sizes, const Shape& strides, Visit&& visit) {
  OffsetWalk walk(sizes, strides);
  for (std::int64_t left = element_count(sizes); left > 0; --left) visit(walk.next());
}

/// Calls `visit(offset, length, stride)` for runs of equally spaced elements that cover the tensor in row-major order.
/// The runs are as long as the strides allow: a contiguous tensor is one.
template <typename Visit>
void for_each_run(Shape sizes, Shape strides, Visit&& visit) {
  if (element_count(sizes) == 0) return;
  std::int64_t length = 1;
  std::int64_t stride = 1;
  for (; !sizes.empty(); sizes.pop_back(), strides.pop_back()) {
    if (sizes.back() == 1) continue;
    if (length == 1) stride = strides.back();
    if (strides.back() != length * stride) break;
    length *= sizes.back();
  }
  for_each_offset(sizes, strides, [&](std::int64_t offset) { visit(offset, length, stride); });
}

}  // namespace memprobe

#include "common/tensor/shape.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "common/base/errors.h"
#include "common/base/numbers.h"
#include "common/base/text.h"
#include "common/tensor/dtype.h"

namespace memprobe {
namespace {

/// The dimensions from the one that varies slowest in memory to the one that varies fastest.
std::vector<std::size_t> memory_order(std::size_t rank, Layout layout) {
  std::vector<std::size_t> order(rank);
  std::iota(order.begin(), order.end(), 0);
  if (layout == Layout::transposed && rank >= 2) std::swap(order[rank - 1], order[rank - 2]);
  if (layout == Layout::channels_last && rank >= 2) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

}  // namespace

Shape parse_shape(std::string_view text) {
  refuse_digit_groups(text);
  std::string body = lowercase(trim(text));
  if (body == "scalar") return {};
  if ((body.starts_with('(') && body.ends_with(')')) || (body.starts_with('[') && body.ends_with(']'))) {
    body = std::string(trim(body.substr(1, body.size() - 2)));
    if (body.empty()) return {};
    if (body.ends_with(',')) body.pop_back();
  }
  Shape shape;
  for (const std::string& piece : split(body, body.find(',') == std::string::npos ? 'x' : ',')) {
    if (piece.empty() || piece.find_first_not_of("0123456789") != std::string::npos) {
      throw UsageError(quote(text) + " is not a shape; write sizes such as 2x3, (2, 3), 7 or scalar");
    }
    shape.push_back(read_integer(piece).value_or(INT64_MAX));
  }
  validate_shape(shape);
  return shape;
}

std::vector<Shape> parse_shapes(std::string_view text) {
  refuse_digit_groups(text);
  if (lowercase(text).find_first_of("xs([") == std::string::npos) return {parse_shape(text)};
  std::vector<Shape> shapes;
  for (const std::string& piece : split_outside_brackets(text)) shapes.push_back(parse_shape(piece));
  return shapes;
}

std::string format_shape(const Shape& shape) {
  return shape.empty() ? "scalar" : fmt::format("{}", fmt::join(shape, "x"));
}

void validate_shape(const Shape& shape) {
  if (shape.size() > kMaxRank) throw UsageError(fmt::format("a shape has at most {} dimensions", kMaxRank));
  std::uint64_t span = 1;
  for (const std::int64_t size : shape) {
    if (size < 0) throw UsageError("a shape has no negative sizes");
    span = saturating_multiply(span, std::max<std::uint64_t>(static_cast<std::uint64_t>(size), 1));
  }
  if (span > kMaxElements) throw UsageError("the shape is too large: its size in bytes would overflow");
}

std::int64_t element_count(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
}

bool is_sparse(Layout layout) { return layout == Layout::sparse || layout == Layout::csr; }

bool layout_fits(Layout layout, std::size_t rank) {
  if (layout == Layout::channels_last) return rank == 4 || rank == 5;
  return layout != Layout::csr || rank == 2;
}

Geometry geometry_of(const Shape& shape, Layout layout) {
  Geometry geometry{shape, Shape(shape.size()), layout == Layout::offset ? 1 : 0, 0};
  const auto order = memory_order(shape.size(), layout);
  std::int64_t stride = layout == Layout::strided ? 2 : 1;
  for (auto d = order.rbegin(); d != order.rend(); ++d) {
    geometry.strides[*d] = stride;
    stride *= std::max<std::int64_t>(shape[*d], 1);
  }
  if (layout == Layout::expanded && !shape.empty()) geometry.strides[0] = 0;
  if (element_count(shape) == 0) {
    geometry.offset = 0;
    return geometry;
  }
  geometry.storage_elements = geometry.offset + static_cast<std::int64_t>(span_of(shape, geometry.strides));
  return geometry;
}

Geometry geometry_of(const TensorSpec& spec) {
  Geometry geometry = geometry_of(spec.shape, spec.layout);
  if (!spec.strides.empty()) geometry.strides = spec.strides;
  if (geometry.storage_elements == 0) return geometry;
  const auto bytes = static_cast<std::int64_t>(info(spec.dtype).bytes);
  geometry.offset += spec.offset_bytes / bytes;
  geometry.shift_bytes = static_cast<std::size_t>(spec.offset_bytes % bytes);
  geometry.storage_elements = geometry.offset + static_cast<std::int64_t>(span_of(spec.shape, geometry.strides));
  return geometry;
}

std::uint64_t span_of(const Shape& sizes, const Shape& strides) {
  if (element_count(sizes) == 0) return 0;
  std::uint64_t span = 1;
  for (std::size_t d = 0; d < sizes.size(); ++d) {
    span = saturating_add(
        span, saturating_multiply(static_cast<std::uint64_t>(sizes[d] - 1), static_cast<std::uint64_t>(strides[d])));
  }
  return span;
}

bool is_rearranged(const TensorSpec& spec) {
  if (is_sparse(spec.layout)) return false;
  const Geometry geometry = geometry_of(spec);
  return geometry.offset != 0 || geometry.shift_bytes != 0 ||
         geometry.strides != geometry_of(spec.shape, Layout::contiguous).strides;
}

TensorSpec in_layout(TensorSpec spec, Layout layout) {
  spec.layout = layout;
  spec.strides.clear();
  spec.offset_bytes = 0;
  return spec;
}

}  // namespace memprobe

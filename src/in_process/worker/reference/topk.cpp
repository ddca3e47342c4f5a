#include "in_process/worker/reference/topk.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "common/base/vectorised.h"
#include "common/tensor/dtype.h"
#include "common/tensor/elements.h"
#include "common/tensor/shape.h"
#include "in_process/worker/reference/form.h"

namespace memprobe {
namespace {

/// The rank order of topk: `a` comes strictly after `b` in ascending order. Written without branches, to vectorise.
template <typename T>
bool above(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) {
    return static_cast<bool>(static_cast<int>(!(a <= b)) & static_cast<int>(!std::isnan(b)));
  } else {
    return a > b;
  }
}

template <typename T>
std::size_t count_beating(std::span<const T> values, T bound, bool largest) {
  std::size_t count = 0;
  for (const T value : values) count += (largest ? above(value, bound) : above(bound, value)) ? 1 : 0;
  return count;
}

MEMPROBE_VECTORISED bool any_beats(std::span<const double> values, double bound, bool largest) {
  return count_beating(values, bound, largest) != 0;
}

MEMPROBE_VECTORISED bool any_beats(std::span<const std::int64_t> values, std::int64_t bound, bool largest) {
  return count_beating(values, bound, largest) != 0;
}

/// One row of a tensor along the topk dimension.
struct Row {
  Dtype dtype;
  const std::byte* first;
  std::int64_t stride_bytes;

  template <typename T>
  void read(std::int64_t start, std::span<T> out) const {
    load(dtype, first + start * stride_bytes, stride_bytes, out);
  }
};

Row row_of(const TensorView& tensor, std::size_t dim, std::int64_t row) {
  const auto bytes = static_cast<std::int64_t>(info(tensor.dtype).bytes);
  std::int64_t offset = 0;
  for (std::size_t d = tensor.sizes.size(); d-- > 0;) {
    if (d == dim) continue;
    offset += row % tensor.sizes[d] * tensor.strides[d];
    row /= tensor.sizes[d];
  }
  return {tensor.dtype, tensor.data + offset * bytes, tensor.strides[dim] * bytes};
}

template <typename T>
class RowJudge {
 public:
  RowJudge(const TopkCheck& asked, std::int64_t length, std::int64_t k)
      : asked_(asked),
        length_(length),
        values_(static_cast<std::size_t>(k)),
        indices_(static_cast<std::size_t>(k)),
        taken_(static_cast<std::size_t>(length)) {}

  std::optional<Mismatch> judge(const Row& input, const Row& values, const Row& indices) {
    values.read(0, std::span(values_));
    indices.read(0, std::span(indices_));
    if (auto mismatch = check_indices(input)) return mismatch;
    for (std::size_t i = 1; asked_.sorted && i < values_.size(); ++i) {
      if (!beats(values_[i], values_[i - 1])) continue;
      return Mismatch{"values", fmt::format("values[{}] = {} comes before values[{}] = {}, which is out of order",
                                            i - 1, values_[i - 1], i, values_[i])};
    }
    auto mismatch = check_nothing_better(input);
    for (const std::int64_t index : indices_) taken_[static_cast<std::size_t>(index)] = false;
    return mismatch;
  }

 private:
  [[nodiscard]] bool beats(T a, T b) const { return asked_.largest ? above(a, b) : above(b, a); }

  std::optional<Mismatch> check_indices(const Row& input) {
    for (std::size_t i = 0; i < indices_.size(); ++i) {
      const std::int64_t index = indices_[i];
      if (index < 0 || index >= length_) {
        return Mismatch{"indices", fmt::format("indices[{}] = {} is outside 0..{}", i, index, length_ - 1)};
      }
      if (taken_[static_cast<std::size_t>(index)]) {
        return Mismatch{"indices", fmt::format("indices[{}] = {} is a repeat", i, index)};
      }
      taken_[static_cast<std::size_t>(index)] = true;
      T there{};
      input.read(index, std::span(&there, 1));
      if (above(there, values_[i]) || above(values_[i], there)) {
        return Mismatch{"values",
                        fmt::format("values[{}] is {}, but its index {} points at {}", i, values_[i], index, there)};
      }
    }
    return std::nullopt;
  }

  /// The chosen elements are a top-k exactly when all that beat the worst of them are among them.
  std::optional<Mismatch> check_nothing_better(const Row& input) {
    const T worst = *std::max_element(values_.begin(), values_.end(), [&](T a, T b) { return beats(a, b); });
    std::array<T, 128> buffer{};
    for (std::int64_t start = 0; start < length_; start += std::ssize(buffer)) {
      const auto chunk =
          std::span(buffer).first(static_cast<std::size_t>(std::min(std::ssize(buffer), length_ - start)));
      input.read(start, chunk);
      if (!any_beats(chunk, worst, asked_.largest)) continue;
      for (std::size_t i = 0; i < chunk.size(); ++i) {
        const std::size_t index = static_cast<std::size_t>(start) + i;
        if (!beats(chunk[i], worst) || taken_[index]) continue;
        return Mismatch{"values", fmt::format("{} at index {} was left out in favour of {}", chunk[i], index, worst)};
      }
    }
    return std::nullopt;
  }

  const TopkCheck& asked_;
  std::int64_t length_;
  std::vector<T> values_;
  std::vector<std::int64_t> indices_;
  std::vector<bool> taken_;
};

template <typename T>
std::optional<Mismatch> check_rows(const TopkCheck& asked, std::size_t dim, const TensorView& input,
                                   const TensorView& values, const TensorView& indices) {
  const std::int64_t k = values.sizes[dim];
  RowJudge<T> judge(asked, input.sizes[dim], k);
  const std::int64_t rows = element_count(values.sizes) / k;
  for (std::int64_t row = 0; row < rows; ++row) {
    auto mismatch = judge.judge(row_of(input, dim, row), row_of(values, dim, row), row_of(indices, dim, row));
    if (!mismatch) continue;
    mismatch->what = fmt::format("in row {}, {}", row, mismatch->what);
    return mismatch;
  }
  return std::nullopt;
}

}  // namespace

std::optional<Mismatch> check_topk(const TopkCheck& asked, TensorView input, TensorView values, TensorView indices) {
  const auto rank = std::max<std::int64_t>(std::ssize(input.sizes), 1);
  const auto dim = static_cast<std::size_t>((asked.dim + rank) % rank);
  Shape shape = input.sizes;
  if (!shape.empty()) shape[dim] = asked.k;
  if (auto mismatch = check_form("values", values, input.dtype, shape)) return mismatch;
  if (auto mismatch = check_form("indices", indices, Dtype::i64, shape)) return mismatch;
  if (element_count(shape) == 0 || asked.k == 0) return std::nullopt;
  if (shape.empty()) {
    for (TensorView* tensor : {&input, &values, &indices}) tensor->sizes = tensor->strides = {1};
  }
  return holds_integers(input.dtype) ? check_rows<std::int64_t>(asked, dim, input, values, indices)
                                     : check_rows<double>(asked, dim, input, values, indices);
}

}  // namespace memprobe

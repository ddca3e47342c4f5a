#include "common/tensor/tensor_data.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>
#include <unordered_set>

#include "common/base/errors.h"
#include "common/base/numbers.h"
#include "common/base/random.h"
#include "common/base/vectorised.h"
#include "common/tensor/dtype.h"
#include "common/tensor/elements.h"
#include "common/tensor/shape.h"

namespace memprobe {
namespace {

constexpr std::int64_t kChunk = 512;

/// The sizes of what is stored: a dimension of stride 0 stores its first row only.
Shape stored_shape(const TensorSpec& spec) {
  Shape shape = spec.shape;
  if (spec.layout == Layout::expanded && !shape.empty()) shape[0] = std::min<std::int64_t>(shape[0], 1);
  for (std::size_t d = 0; d < spec.strides.size(); ++d)
    shape[d] = spec.strides[d] == 0 ? std::min<std::int64_t>(shape[d], 1) : shape[d];
  return shape;
}

MEMPROBE_VECTORISED void random_reals(std::uint64_t seed, std::uint64_t start, double least, double most,
                                      std::span<double> out) {
  // With AVX2, GCC turns a product with a constant into a long chain of shifts, so it is not shown these.
  const volatile Multipliers hidden;
  const Multipliers by{hidden.first, hidden.second};
  for (std::size_t i = 0; i < out.size(); ++i) {
    const double part = unit_interval(random_at(seed, start + i, by));
    out[i] = least * (1 - part) + most * part;
  }
}

/// The values of one tensor, by row-major position.
class Source {
 public:
  Source(const TensorSpec& spec, std::uint64_t seed)
      : spec_(spec), type_(info(spec.dtype)), seed_(seed), count_(stored_count(spec)) {}

  void reals(std::int64_t start, bool imaginary, std::span<double> out) const {
    const std::uint64_t seed = imaginary ? ~seed_ : seed_;
    const bool ranged = spec_.fill == Fill::range;
    const double least = ranged ? spec_.values[0].real : -1;
    const double most = ranged ? spec_.values[1].real : 1;
    if (spec_.fill == Fill::values) {
      each(start, out, [&](std::int64_t i) { return imaginary ? given(i).imag : given(i).real; });
    } else if (is_ordered()) {
      each(start, out, [&](std::int64_t i) { return 2 * fraction_of_the_way(i) - 1; });
    } else {
      random_reals(seed, static_cast<std::uint64_t>(start), least, most, out);
    }
    if (spec_.fill == Fill::some_nan) sprinkle<double>(start, out, NAN, NAN);
    if (spec_.fill == Fill::some_inf) sprinkle<double>(start, out, -INFINITY, INFINITY);
  }

  void integers(std::int64_t start, std::span<std::int64_t> out) const {
    const bool ranged = spec_.fill == Fill::range;
    const std::int64_t least = ranged ? spec_.values[0].exact.value_or(0) : 0;
    const std::int64_t most = ranged ? spec_.values[1].exact.value_or(0) : std::min<std::int64_t>(9, type_.most);
    if (type_.category == Category::quantized) {
      std::array<double, kChunk> real;
      reals(start, false, std::span(real).first(out.size()));
      for (std::size_t i = 0; i < out.size(); ++i) out[i] = quantized(real.at(i));
    } else if (spec_.fill == Fill::values) {
      each(start, out, [&](std::int64_t i) { return given(i).exact.value_or(0); });
    } else if (is_ordered()) {
      const auto top = static_cast<double>(std::min(count_ - 1, type_.most));
      each(start, out, [&](std::int64_t i) { return std::llround(top * fraction_of_the_way(i)); });
    } else {
      each(start, out, [=, seed = seed_](std::int64_t i) {
        return integer_between(random_at(seed, static_cast<std::uint64_t>(i)), least, most);
      });
      if (spec_.fill == Fill::some_inf) sprinkle(start, out, type_.least, type_.most);
    }
  }

 private:
  template <typename T, typename Make>
  static void each(std::int64_t start, std::span<T> out, Make make) {
    for (std::size_t i = 0; i < out.size(); ++i) out[i] = make(start + static_cast<std::int64_t>(i));
  }

  /// Rows get from a half down to a 256th of special values, so that some top-k are all special and some are mixed.
  template <typename T>
  void sprinkle(std::int64_t start, std::span<T> out, T low, T high) const {
    const std::int64_t row_length = spec_.shape.empty() ? 1 : spec_.shape.back();
    each(start, out, [&](std::int64_t i) {
      const std::uint64_t bits = random_at(seed_ + 1, static_cast<std::uint64_t>(i));
      const std::uint64_t mask = (2U << static_cast<unsigned>(i / row_length % 8)) - 1;
      if ((bits & mask) != 0 && i != count_ / 2) return out[static_cast<std::size_t>(i - start)];
      return bits >> 63U == 0 ? low : high;
    });
  }

  [[nodiscard]] bool is_ordered() const { return spec_.fill == Fill::ascending || spec_.fill == Fill::descending; }

  [[nodiscard]] double fraction_of_the_way(std::int64_t i) const {
    const std::int64_t steps = spec_.fill == Fill::ascending ? i : count_ - 1 - i;
    return static_cast<double>(steps) / static_cast<double>(std::max<std::int64_t>(count_ - 1, 1));
  }

  [[nodiscard]] const Number& given(std::int64_t i) const {
    return spec_.values[spec_.values.size() == 1 ? 0 : static_cast<std::size_t>(i)];
  }

  [[nodiscard]] std::int64_t quantized(double real) const {
    const double level = std::nearbyint(real / spec_.scale) + static_cast<double>(spec_.zero_point);
    if (std::isnan(level)) return spec_.zero_point;
    return static_cast<std::int64_t>(
        std::clamp(level, static_cast<double>(type_.least), static_cast<double>(type_.most)));
  }

  const TensorSpec& spec_;
  const DtypeInfo& type_;
  std::uint64_t seed_;
  std::int64_t count_;
};

void copy_file(const TensorSpec& spec, std::span<const std::byte> file, std::byte* storage) {
  if (file.size() < end_in_file(spec)) throw CannotCheck(quote(spec.file.path) + " became shorter during the run");
  if (stored_count(spec) == 0) return;
  const Geometry geometry = geometry_of(spec);
  const std::size_t bytes = info(spec.dtype).bytes;
  const std::size_t component = info(info(spec.dtype).stored_as).bytes;
  std::byte* first = storage + static_cast<std::size_t>(geometry.offset) * bytes;
  copy_elements({spec.dtype, file.data() + spec.file.offset_bytes, stored_shape(spec), spec.file.strides}, bytes, first,
                geometry.strides);
  std::byte* end = spec.file.swapped ? storage + storage_bytes(spec) : first;
  for (std::byte* at = first; at < end; at += component) std::reverse(at, at + component);
}

/// Row-major positions of the entries: distinct and sorted, or, when uncoalesced, unsorted and with a repeat.
std::vector<std::int64_t> sparse_positions(const TensorSpec& spec, std::uint64_t seed) {
  Random random(seed);
  const std::int64_t count = element_count(spec.shape);
  std::vector<std::int64_t> positions;
  if (!spec.coalesced) {
    for (std::int64_t i = 0; i < spec.nnz; ++i) positions.push_back(random.between(0, count - 1));
    if (!positions.empty()) positions.back() = positions.front();
    return positions;
  }
  std::unordered_set<std::int64_t> taken;  // Floyd's sampling: one draw for each entry, however dense
  for (std::int64_t top = count - spec.nnz; top < count; ++top) {
    const std::int64_t drawn = random.between(0, top);
    positions.push_back(taken.contains(drawn) ? top : drawn);
    taken.insert(positions.back());
  }
  std::sort(positions.begin(), positions.end());
  return positions;
}

TensorSpec index_tensor(Shape shape, const std::vector<std::int64_t>& indices) {
  TensorSpec spec{.dtype = Dtype::i64, .shape = std::move(shape), .fill = Fill::values};
  spec.values.reserve(indices.size());
  for (const std::int64_t index : indices) spec.values.push_back(Number::of_integer(index));
  return spec;
}

}  // namespace

std::uint64_t seed_at(std::uint64_t parent, std::size_t position) { return random_at(parent, position); }

std::int64_t stored_count(const TensorSpec& spec) {
  return is_sparse(spec.layout) ? spec.nnz : element_count(stored_shape(spec));
}

bool is_pure_output(const Call& call, std::size_t index) {
  const Parameter& parameter = call.schema.arguments[index];
  const Value& value = call.values[index];
  return parameter.written && parameter.keyword_only && !call.schema.returns.empty() &&
         call.schema.returns[0].written && value.kind == Value::Kind::tensor && value.tensor.fill == Fill::random &&
         !is_sparse(value.tensor.layout);
}

bool holds_a_reference(const Value& value) {
  return value.kind == Value::Kind::reference || std::any_of(value.items.begin(), value.items.end(), holds_a_reference);
}

bool may_get_gradient(const Call& call, std::size_t index) {
  const Parameter& parameter = call.schema.arguments[index];
  bool has_floats = false;
  for_each_tensor(call.values[index],
                  [&](const TensorSpec& spec) { has_floats = has_floats || !holds_integers(spec.dtype); });
  return has_floats && !parameter.written && parameter.type.starts_with("Tensor") &&
         !holds_a_reference(call.values[index]);
}

std::uint64_t storage_bytes(const TensorSpec& spec) {
  const std::size_t bytes = info(spec.dtype).bytes;
  if (!is_sparse(spec.layout)) {
    return static_cast<std::uint64_t>(geometry_of(spec).storage_elements) * bytes;
  }
  // Indices pass through a TensorSpec on their way into the tensor, which costs more than the tensor itself.
  constexpr std::uint64_t kIndexBytes = sizeof(Number) + 3 * sizeof(std::int64_t);
  const auto row_starts = static_cast<std::uint64_t>(spec.layout == Layout::csr ? spec.shape[0] + 1 : 0);
  return saturating_add(
      saturating_multiply(static_cast<std::uint64_t>(spec.nnz), bytes + spec.shape.size() * kIndexBytes),
      saturating_multiply(row_starts, kIndexBytes));
}

std::uint64_t storage_bytes(const std::vector<Call>& calls) {
  std::uint64_t total = 0;
  for (const Call& call : calls) {
    for (const Value& value : call.values) {
      for_each_tensor(value, [&](const TensorSpec& spec) { total = saturating_add(total, storage_bytes(spec)); });
    }
  }
  return total;
}

std::uint64_t end_in_file(const TensorSpec& spec) {
  return saturating_add(spec.file.offset_bytes,
                        saturating_multiply(span_of(spec.shape, spec.file.strides), info(spec.dtype).bytes));
}

void fill_dense(const TensorSpec& spec, std::uint64_t seed, std::span<const std::byte> file, std::byte* storage,
                Share share) {
  if (spec.fill == Fill::file) return share.index == 0 ? copy_file(spec, file, storage) : void();
  const std::int64_t share_length = stored_count(spec) / share.count + 1;
  const std::int64_t share_start = share.index * share_length;
  const Source source(spec, seed);
  const Geometry geometry = geometry_of(spec);
  const auto bytes = static_cast<std::int64_t>(info(spec.dtype).bytes);
  const bool integral = holds_integers(spec.dtype);
  const bool complex = info(spec.dtype).category == Category::complex;
  std::array<double, kChunk> reals{};
  std::array<std::int64_t, kChunk> integers{};
  std::int64_t position = 0;
  const auto fill_chunk = [&](std::byte* first, std::size_t count, std::int64_t stride_bytes) {
    if (position < share_start || position >= share_start + share_length) return;
    if (integral) {
      source.integers(position, {integers.data(), count});
      return store(spec.dtype, std::span(integers).first(count), first, stride_bytes);
    }
    for (int part = 0; part < (complex ? 2 : 1); ++part) {
      source.reals(position, part == 1, {reals.data(), count});
      store(spec.dtype, std::span(reals).first(count), first + part * bytes / 2, stride_bytes);
    }
  };
  for_each_run(stored_shape(spec), geometry.strides,
               [&](std::int64_t offset, std::int64_t length, std::int64_t stride) {
                 for (std::int64_t done = 0; done < length; done += kChunk) {
                   const std::int64_t count = std::min(kChunk, length - done);
                   fill_chunk(storage + (geometry.offset + offset + done * stride) * bytes,
                              static_cast<std::size_t>(count), stride * bytes);
                   position += count;
                 }
               });
}

std::vector<TensorSpec> sparse_pieces(const TensorSpec& spec, std::uint64_t seed) {
  TensorSpec values = spec;
  values.layout = Layout::contiguous;
  values.shape = {spec.nnz};
  const std::vector<std::int64_t> positions = sparse_positions(spec, ~seed);

  if (spec.layout == Layout::csr) {
    std::vector<std::int64_t> row_starts(static_cast<std::size_t>(spec.shape[0]) + 1);
    std::vector<std::int64_t> columns;
    for (const std::int64_t position : positions) {
      ++row_starts[static_cast<std::size_t>(position / spec.shape[1]) + 1];
      columns.push_back(position % spec.shape[1]);
    }
    std::partial_sum(row_starts.begin(), row_starts.end(), row_starts.begin());
    return {index_tensor({spec.shape[0] + 1}, row_starts), index_tensor({spec.nnz}, columns), values};
  }
  const Shape strides = geometry_of(spec.shape, Layout::contiguous).strides;
  std::vector<std::int64_t> indices;
  for (std::size_t d = 0; d < spec.shape.size(); ++d) {
    for (const std::int64_t position : positions) indices.push_back(position / strides[d] % spec.shape[d]);
  }
  return {index_tensor({static_cast<std::int64_t>(spec.shape.size()), spec.nnz}, indices), values};
}

}  // namespace memprobe

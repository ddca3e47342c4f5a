#include "supervisor/probes/op/extreme_integers.h"

#include <fmt/format.h>

#include "common/tensor/dtype.h"
#include "common/tensor/elements.h"
#include "common/tensor/shape.h"
#include "common/tensor/tensor_data.h"
#include "common/tensor/tensor_literal.h"

namespace memprobe {
namespace {

constexpr std::int64_t kMaxShownValues = 8;

std::string with_integers(TensorSpec spec, std::uint64_t seed) {
  const DtypeInfo& type = info(spec.dtype);
  const std::int64_t count = stored_count(spec);
  if (count == 0 || count > kMaxShownValues || is_sparse(spec.layout) || count != element_count(spec.shape) ||
      spec.layout == Layout::expanded) {
    spec.fill = Fill::random;
    return fmt::format("{}(with {} and {})", format_tensor(spec), type.least, type.most);
  }
  const TensorSpec flat = in_layout(spec, Layout::contiguous);
  std::vector<std::byte> storage(storage_bytes(flat));
  fill_dense(flat, seed, {}, storage.data());
  Shape values(static_cast<std::size_t>(count));
  load(spec.dtype, storage.data(), static_cast<std::int64_t>(type.bytes), values);
  spec.fill = Fill::values;
  for (const std::int64_t value : values) spec.values.push_back(Number::of_integer(value));
  return format_tensor(spec);
}

/// The title lists the tensors in the order in which they are visited.
void show_in(const Value& value, std::uint64_t seed, std::string& title) {
  for (std::size_t i = 0; i < value.items.size(); ++i) show_in(value.items[i], seed_at(seed, i), title);
  const TensorSpec& spec = value.tensor;
  if (value.kind != Value::Kind::tensor || spec.fill != Fill::some_inf ||
      info(spec.dtype).category != Category::integer)
    return;
  const std::string literal = format_tensor(spec);
  if (const auto at = title.find(literal); at != std::string::npos)
    title.replace(at, literal.size(), with_integers(spec, seed));
}

}  // namespace

void show_extreme_integers(const Program& program, Result& result) {
  for (std::size_t step = 0; step < program.calls.size(); ++step) {
    const std::vector<Value>& values = program.calls[step].values;
    for (std::size_t i = 0; i < values.size(); ++i)
      show_in(values[i], seed_at(seed_at(program.seed, step), i), result.title);
  }
}

}  // namespace memprobe

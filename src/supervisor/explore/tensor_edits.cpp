#include "supervisor/explore/tensor_edits.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "common/base/errors.h"
#include "common/tensor/dtype.h"
#include "common/tensor/shape.h"
#include "common/tensor/tensor_data.h"
#include "common/tensor/tensor_literal.h"

namespace memprobe {
namespace {

bool lists_each_value(const TensorSpec& spec) { return spec.fill == Fill::values && spec.values.size() != 1; }

/// Mends what a change of shape or layout has broken.
void refit(TensorSpec& spec) {
  if (!layout_fits(spec.layout, spec.shape.size()))
    spec.layout = is_sparse(spec.layout) ? Layout::sparse : Layout::contiguous;
  spec.nnz = is_sparse(spec.layout) ? std::min(spec.nnz, element_count(spec.shape)) : 0;
  spec.coalesced = spec.coalesced || spec.layout != Layout::sparse;
  if (spec.fill == Fill::file) spec.fill = Fill::random;
  if (!lists_each_value(spec)) return;
  const std::vector<Number> old = spec.values;
  spec.values.resize(static_cast<std::size_t>(stored_count(spec)));
  for (std::size_t i = 0; i < spec.values.size() && !old.empty(); ++i) spec.values[i] = old[i % old.size()];
  if (spec.values.empty()) spec.fill = Fill::random;
}

/// Keeps the order of the dimensions in memory, and which of them repeat or have gaps.
void refit_strides(TensorSpec& spec, const Shape& old_shape) {
  std::vector<std::size_t> order(spec.strides.size());
  std::iota(order.rbegin(), order.rend(), 0);
  std::stable_sort(order.begin(), order.end(), [&](auto a, auto b) { return spec.strides[a] < spec.strides[b]; });
  std::int64_t old_extent = 1;
  std::int64_t extent = 1;
  for (const std::size_t d : order) {
    if (spec.strides[d] == 0) continue;
    const bool has_gap = old_shape[d] > 1 && spec.strides[d] > old_extent;
    if (old_shape[d] > 1) old_extent = spec.strides[d] * old_shape[d];
    spec.strides[d] = has_gap ? 2 * extent : extent;
    extent = spec.strides[d] * std::max<std::int64_t>(spec.shape[d], 1);
  }
}

void add_slots(const Parameter& parameter, Value& value, bool in_list, std::vector<Slot>& slots) {
  slots.push_back({&parameter, &value, in_list});
  for (Value& item : value.items) add_slots(parameter, item, true, slots);
}

}  // namespace

void resize_dimension(TensorSpec& spec, std::size_t dimension, std::int64_t size, bool keep_end) {
  const std::int64_t old_size = spec.shape[dimension];
  if (lists_each_value(spec) && std::ssize(spec.values) == element_count(spec.shape) && !spec.values.empty()) {
    const std::int64_t inner =
        element_count({spec.shape.begin() + static_cast<std::ptrdiff_t>(dimension) + 1, spec.shape.end()});
    const std::int64_t shift = keep_end ? std::max<std::int64_t>(old_size - size, 0) : 0;
    std::vector<Number> values;
    for (std::int64_t outer = 0; outer < std::ssize(spec.values); outer += old_size * inner) {
      for (std::int64_t i = 0; i < size; ++i) {
        const auto row = spec.values.begin() + outer + (i + shift) % old_size * inner;
        values.insert(values.end(), row, row + inner);
      }
    }
    spec.values = std::move(values);
  }
  const Shape old_shape = spec.shape;
  spec.shape[dimension] = size;
  refit_strides(spec, old_shape);
  refit(spec);
}

void remove_dimension(TensorSpec& spec, std::size_t dimension) {
  resize_dimension(spec, dimension, 1);
  spec.shape.erase(spec.shape.begin() + static_cast<std::ptrdiff_t>(dimension));
  if (!spec.strides.empty()) spec.strides.erase(spec.strides.begin() + static_cast<std::ptrdiff_t>(dimension));
  refit(spec);
}

void insert_dimension(TensorSpec& spec, std::size_t dimension) {
  spec.shape.insert(spec.shape.begin() + static_cast<std::ptrdiff_t>(dimension), 1);
  if (!spec.strides.empty()) spec.strides.insert(spec.strides.begin() + static_cast<std::ptrdiff_t>(dimension), 1);
  refit(spec);
}

void change_dtype(TensorSpec& spec, Dtype dtype) {
  if (dtype == spec.dtype) return;
  const DtypeInfo& type = info(dtype);
  if (const auto old_bytes = static_cast<std::int64_t>(info(spec.dtype).bytes); spec.offset_bytes % old_bytes == 0)
    spec.offset_bytes = spec.offset_bytes / old_bytes * static_cast<std::int64_t>(type.bytes);
  spec.dtype = dtype;
  spec.zero_point = 0;
  if (spec.fill == Fill::some_nan && holds_integers(dtype)) spec.fill = Fill::some_inf;
  for (Number& value : spec.values) {
    if (type.category != Category::complex) value.imag = 0;
    if (type.category != Category::integer && type.category != Category::boolean) continue;
    const std::int64_t whole = value.exact.value_or(std::fabs(value.real) < 0x1p62 ? std::llround(value.real) : 0);
    value = Number::of_integer(std::clamp(whole, type.least, type.most));
  }
  refit(spec);
}

void change_layout(TensorSpec& spec, Layout layout) {
  if (layout == spec.layout && spec.strides.empty() && spec.offset_bytes == 0) return;
  spec = in_layout(spec, layout);
  refit(spec);
}

std::vector<Slot> slots_of(std::vector<Call>& calls) {
  std::vector<Slot> slots;
  for (Call& call : calls) {
    for (std::size_t i = 0; i < call.values.size(); ++i)
      add_slots(call.schema.arguments[i], call.values[i], false, slots);
  }
  return slots;
}

std::vector<TensorSpec*> tensors_of(std::vector<Call>& calls) {
  std::vector<TensorSpec*> tensors;
  for (const Slot& slot : slots_of(calls)) {
    if (slot.value->kind == Value::Kind::tensor) tensors.push_back(&slot.value->tensor);
  }
  return tensors;
}

void resize_everywhere(std::vector<Call>& calls, std::int64_t from, std::int64_t to, bool keep_end) {
  for (TensorSpec* spec : tensors_of(calls)) {
    for (std::size_t d = 0; d < spec->shape.size(); ++d) {
      if (spec->shape[d] == from) resize_dimension(*spec, d, to, keep_end);
    }
  }
}

void replace_integers(std::vector<Call>& calls, std::int64_t from, std::int64_t to) {
  for (const Slot& slot : slots_of(calls)) {
    Value& value = *slot.value;
    if (value.kind == Value::Kind::integer && value.text.empty() && value.number.exact == from)
      value.number = Number::of_integer(to);
  }
}

bool can_be_made(std::vector<Call>& calls) {
  try {
    for (const TensorSpec* spec : tensors_of(calls)) validate(*spec);
    return true;
  } catch (const UsageError&) {
    return false;
  }
}

}  // namespace memprobe

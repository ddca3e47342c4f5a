#include <algorithm>
#include <cmath>
#include <functional>
#include <set>

#include "common/tensor/bind.h"
#include "common/tensor/dtype.h"
#include "common/tensor/shape.h"
#include "supervisor/explore/call_edits.h"
#include "supervisor/explore/edges.h"
#include "supervisor/explore/tensor_edits.h"

namespace memprobe {
namespace {

using Calls = std::vector<Call>;
using Kind = Value::Kind;

/// Beyond this, trying each listed value on its own takes longer than it is worth.
constexpr std::size_t kMaxValuesTriedSingly = 16;

class SmallerCalls {
 public:
  explicit SmallerCalls(Calls calls) : calls_(std::move(calls)), seen_{format_calls(calls_)} {}

  std::vector<Calls> candidates() {
    if (calls_.size() > 1) add([](Calls& calls) { calls.pop_back(); });
    shrink_shared_sizes();
    for (std::size_t i = 0; i < tensors_of(calls_).size(); ++i) shrink_shape(i);
    simplify_dtypes();
    for (std::size_t i = 0; i < slots_of(calls_).size(); ++i) simplify_slot(i);
    for (std::size_t i = 0; i < tensors_of(calls_).size(); ++i) simplify_tensor(i);
    return std::move(candidates_);
  }

 private:
  void add(const std::function<void(Calls&)>& edit) {
    Calls edited = calls_;
    edit(edited);
    if (can_be_made(edited) && seen_.insert(format_calls(edited)).second) candidates_.push_back(std::move(edited));
  }

  void add_for_tensor(std::size_t index, const std::function<void(TensorSpec&)>& edit) {
    add([&](Calls& calls) { edit(*tensors_of(calls)[index]); });
  }

  /// Sizes that must agree only get smaller together: wherever the size stands, or at one position of every shape, and
  /// with or without the integer arguments that repeat it.
  void shrink_shared_sizes() {
    std::set<std::pair<std::int64_t, std::size_t>, std::greater<>> sizes;
    for (const TensorSpec* spec : tensors_of(calls_)) {
      for (std::size_t d = 0; d < spec->shape.size(); ++d) sizes.emplace(spec->shape[d], d);
    }
    for (const auto& entry : sizes) {
      const std::int64_t from = entry.first;
      const std::size_t dimension = entry.second;
      for (const std::int64_t to : steps_down(from, 1)) {
        add([&](Calls& calls) { resize_everywhere(calls, from, to); });
        add([&](Calls& calls) {
          resize_everywhere(calls, from, to);
          replace_integers(calls, from, to);
        });
        add([&](Calls& calls) {
          for (TensorSpec* spec : tensors_of(calls)) {
            if (dimension < spec->shape.size() && spec->shape[dimension] == from)
              resize_dimension(*spec, dimension, to);
          }
        });
      }
    }
    // Sizes that differ by a fixed amount, as an input and its too-short partner do, step down together.
    add([](Calls& calls) {
      for (TensorSpec* spec : tensors_of(calls)) {
        if (!spec->shape.empty() && spec->shape[0] > 1) resize_dimension(*spec, 0, spec->shape[0] - 1);
      }
    });
  }

  void shrink_shape(std::size_t index) {
    const TensorSpec& spec = *tensors_of(calls_)[index];
    for (std::size_t d = 0; d < spec.shape.size(); ++d) {
      for (const std::int64_t size : steps_down(spec.shape[d], 1)) {
        for (const bool keep_end : {false, true})
          add_for_tensor(index, [&](TensorSpec& copy) { resize_dimension(copy, d, size, keep_end); });
      }
      if (spec.shape[d] == 1 && spec.shape.size() > 1)
        add_for_tensor(index, [&](TensorSpec& copy) { remove_dimension(copy, d); });
    }
    for (const std::int64_t nnz : steps_down(spec.nnz, 1))
      add_for_tensor(index, [&](TensorSpec& copy) { copy.nnz = nnz; });
  }

  void simplify_dtypes() {
    for (const TensorSpec* original : tensors_of(calls_)) {
      if (original->fill == Fill::file || (original->dtype == Dtype::i64 && tensors_of(calls_).size() > 1)) continue;
      add([&](Calls& calls) {
        for (TensorSpec* spec : tensors_of(calls))
          change_dtype(*spec, spec->dtype == original->dtype ? Dtype::f32 : spec->dtype);
      });
    }
  }

  void simplify_tensor(std::size_t index) {
    const TensorSpec& spec = *tensors_of(calls_)[index];
    if (!is_sparse(spec.layout))
      add_for_tensor(index, [](TensorSpec& copy) { change_layout(copy, Layout::contiguous); });
    add_for_tensor(index, [](TensorSpec& copy) { copy.coalesced = true; });
    // Random values hide what matters in an index tensor or a list of boxes, so only a float pattern goes back to them.
    if (spec.fill != Fill::values && spec.fill != Fill::file && !holds_integers(spec.dtype)) {
      add_for_tensor(index, [](TensorSpec& copy) {
        copy.fill = Fill::random;
        copy.values.clear();
      });
    }
    if (spec.fill != Fill::values) return;
    add_for_tensor(index, [](TensorSpec& copy) { copy.values = {Number::of_integer(0)}; });
    add_for_tensor(index, [](TensorSpec& copy) { copy.values.resize(1); });
    for (std::size_t i = 0; i < spec.values.size() && spec.values.size() <= kMaxValuesTriedSingly; ++i) {
      for (const Number& plainer : plainer_numbers(spec.values[i]))
        add_for_tensor(index, [&](TensorSpec& copy) { copy.values[i] = plainer; });
    }
  }

  /// Numbers nearer to zero, on the same side of it.
  static std::vector<Number> plainer_numbers(const Number& number) {
    if (!number.exact) return {Number::of_integer(0), Number::of_integer(1)};
    const std::int64_t sign = *number.exact < 0 ? -1 : 1;
    std::vector<Number> numbers;
    if (*number.exact < 0 || *number.exact > 2) numbers = {Number::of_integer(0), Number::of_integer(sign)};
    for (const std::int64_t size : steps_down(sign * std::max(*number.exact, -INT64_MAX), 0))
      numbers.push_back(Number::of_integer(sign * size));
    return numbers;
  }

  void simplify_slot(std::size_t index) {
    const Slot slot = slots_of(calls_)[index];
    const Value& value = *slot.value;
    const auto replace = [&](Value plainer) { add([&](Calls& calls) { *slots_of(calls)[index].value = plainer; }); };
    if (value.kind == Kind::omitted) return;
    if (!slot.in_list && slot.parameter->has_default) replace({});
    if (!slot.in_list && slot.parameter->type.ends_with('?')) replace({.kind = Kind::none});
    if (value.kind == Kind::boolean) replace({.kind = Kind::boolean, .number = Number::of_integer(0)});
    if (value.kind == Kind::real) replace({.kind = Kind::real, .number = Number::of_real(1)});
    if (value.kind == Kind::integer && value.text.empty()) {
      for (const Number& plainer : plainer_numbers(value.number)) replace({.kind = Kind::integer, .number = plainer});
    }
    if (value.kind == Kind::list && value.items.size() > 1 && base_type(slot.parameter->type) == "Tensor") {
      add([&](Calls& calls) { slots_of(calls)[index].value->items.pop_back(); });
    }
  }

  Calls calls_;
  std::set<Words> seen_;
  std::vector<Calls> candidates_;
};

}  // namespace

std::vector<Calls> smaller_calls(const Calls& calls) { return SmallerCalls(calls).candidates(); }

}  // namespace memprobe

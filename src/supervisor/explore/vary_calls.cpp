#include <algorithm>
#include <cmath>

#include "common/tensor/bind.h"
#include "common/tensor/dtype.h"
#include "common/tensor/shape.h"
#include "supervisor/explore/argument_guesses.h"
#include "supervisor/explore/call_edits.h"
#include "supervisor/explore/edges.h"
#include "supervisor/explore/tensor_edits.h"

namespace memprobe {
namespace {

using Kind = Value::Kind;

class Mutator {
 public:
  Mutator(std::vector<Call>& calls, Random& random) : calls_(calls), random_(random) {
    std::int64_t largest = 0;
    for (const TensorSpec* spec : tensors_of(calls_)) {
      largest = std::max(largest, element_count(spec->shape));
      sizes_.insert(sizes_.end(), spec->shape.begin(), spec->shape.end());
      counts_.push_back(element_count(spec->shape));
    }
    budget_ = element_budget(largest);
    counts_.insert(counts_.end(), sizes_.begin(), sizes_.end());
    counts_.push_back(2);
  }

  void mutate() {
    const auto slots = slots_of(calls_);
    if (slots.empty()) return;
    if (!sizes_.empty() && random_.one_in(5)) return mutate_all_tensors();
    // Most faults hang on a tensor, and a long list of integers should not crowd the tensors out.
    const auto tensors = tensors_of(calls_);
    if (!tensors.empty() && random_.one_in(3)) return mutate_tensor(*random_.pick(tensors));
    mutate_slot(random_.pick(slots));
  }

  [[nodiscard]] bool within_budget() const {
    const auto tensors = tensors_of(calls_);
    return std::all_of(tensors.begin(), tensors.end(),
                       [&](const TensorSpec* spec) { return element_count(spec->shape) <= budget_; });
  }

 private:
  Dtype any_dtype() {
    using enum Dtype;
    return random_.pick({f32, f64, f64, f16, bf16, i64, i32, i16, i8, u8, boolean, c64, qu8, qi8});
  }

  /// Keeps the tensors in step with each other, so that the operator's own checks still pass.
  void mutate_all_tensors() {
    const auto tensors = tensors_of(calls_);
    if (tensors.empty()) return;
    if (random_.one_in(3)) {
      const Dtype from = random_.pick(tensors)->dtype;
      const Dtype to = any_dtype();
      for (TensorSpec* spec : tensors) change_dtype(*spec, spec->dtype == from ? to : spec->dtype);
      return;
    }
    const std::int64_t from = random_.pick(sizes_);
    // Several dimensions may share the size, so it grows only as far as all of them together can.
    std::int64_t most = budget_;
    for (const TensorSpec* spec : tensors) {
      const auto shared = static_cast<double>(std::count(spec->shape.begin(), spec->shape.end(), from));
      const auto room =
          static_cast<double>(budget_) / static_cast<double>(std::max<std::int64_t>(element_count(spec->shape), 1));
      if (shared > 0)
        most = std::min(most, static_cast<std::int64_t>(static_cast<double>(std::max<std::int64_t>(from, 1)) *
                                                        std::pow(room, 1 / shared)));
    }
    const std::int64_t to = edge_size(random_, from, 0, most);
    resize_everywhere(calls_, from, to);
    if (random_.one_in(2)) replace_integers(calls_, from, to);
  }

  void mutate_tensor(TensorSpec& spec) {
    const std::size_t rank = spec.shape.size();
    const std::size_t choice = random_.index(12);
    if (choice < 4 && rank > 0) {
      const std::size_t dimension = random_.index(rank);
      const std::int64_t size = spec.shape[dimension];
      const std::int64_t others =
          std::max<std::int64_t>(element_count(spec.shape) / std::max<std::int64_t>(size, 1), 1);
      resize_dimension(spec, dimension,
                       choice < 2 ? random_.pick<std::int64_t>({0, 1, std::max<std::int64_t>(size - 1, 0), size + 1})
                                  : edge_size(random_, size, 0, budget_ / others));
    } else if (choice == 4) {
      change_rank(spec);
    } else if (choice == 5) {
      change_dtype(spec, any_dtype());
    } else if (choice < 8 && !is_sparse(spec.layout)) {
      change_layout(spec, any_dense_layout(random_, rank));
    } else if (choice < 8) {
      spec.nnz = edge_size(random_, spec.nnz, 0, std::min(element_count(spec.shape), budget_));
      spec.coalesced = spec.layout == Layout::csr || random_.one_in(2);
    } else {
      mutate_values(spec);
    }
  }

  void change_rank(TensorSpec& spec) {
    const bool to_scalar = random_.one_in(3);
    if (spec.shape.empty() || (!to_scalar && random_.one_in(2)))
      return insert_dimension(spec, random_.index(spec.shape.size() + 1));
    remove_dimension(spec, random_.index(spec.shape.size()));
    while (to_scalar && !spec.shape.empty()) remove_dimension(spec, 0);
  }

  /// An index just outside one of the case's sizes, or far outside.
  std::int64_t edge_index() {
    const std::int64_t size = random_.pick(counts_);
    return random_.pick<std::int64_t>({-2, -1, 0, 1, size - 1, size, size, size + 1, -size - 1, 1000, -1000});
  }

  double edge_real() { return random_.pick<double>({NAN, INFINITY, -INFINITY, 0, -1, 0.5, 2, 1e-30, 1e4}); }

  void mutate_values(TensorSpec& spec) {
    const DtypeInfo& type = info(spec.dtype);
    const bool integers = type.category == Category::integer || type.category == Category::boolean;
    // Floats hold indices too, as the batch number of a box does.
    Number value = integers || random_.one_in(2) ? Number::of_integer(edge_index()) : Number::of_real(edge_real());
    if (integers) value = Number::of_integer(std::clamp(value.exact.value_or(0), type.least, type.most));
    if (spec.fill == Fill::values && spec.values.size() > 1 && !random_.one_in(4)) {
      spec.values[random_.index(spec.values.size())] = value;
    } else if (random_.one_in(4)) {
      spec.fill = random_.pick({Fill::ascending, Fill::descending, Fill::some_inf,
                                holds_integers(spec.dtype) ? Fill::random : Fill::some_nan});
      spec.values.clear();
    } else {
      spec.fill = Fill::values;
      spec.values = {value};
    }
  }

  Value edge_integer(std::int64_t usual) {
    if (random_.one_in(24))
      return integer_value(
          random_.pick<std::int64_t>({INT32_MAX, INT32_MIN, INT64_MAX, INT64_MIN, std::int64_t{1} << 32U}));
    usual = std::clamp<std::int64_t>(usual, INT32_MIN, INT32_MAX);
    if (random_.one_in(3)) return integer_value(std::clamp<std::int64_t>(edge_index(), -256, 256));
    return integer_value(
        random_.pick<std::int64_t>({0, 0, -1, -1, -2, 1, 2, 3, usual - 1, usual + 1, 2 * usual, -usual}));
  }

  void mutate_list(Value& list) {
    if (list.items.empty()) return;
    const std::size_t size = list.items.size();
    const Value last = list.items.back();
    list.items.resize(random_.pick<std::size_t>({0, 1, size / 2, size - 1, size + 1}), last);
  }

  /// Gives an argument that was left out, or none, a value.
  void fill_in(const Parameter& parameter, Value& value) {
    const std::string type = base_type(parameter.type);
    const auto tensors = tensors_of(calls_);
    if (parameter.type.find("[]") != std::string::npos) return;
    if (type == "int") value = edge_integer(1);
    if (type == "bool") value = {.kind = Kind::boolean, .number = Number::of_integer(random_.between(0, 1))};
    if (type == "float" || type == "Scalar") value = {.kind = Kind::real, .number = Number::of_real(edge_real())};
    if (type == "str" && known_strings(parameter.name) != nullptr)
      value = {.kind = Kind::string, .text = random_.pick(*known_strings(parameter.name))};
    if (type == "Tensor" && !tensors.empty()) {
      TensorSpec spec = *random_.pick(tensors);
      while (spec.shape.size() > 1 && !random_.one_in(4)) remove_dimension(spec, random_.index(spec.shape.size()));
      value = tensor_value(spec);
    }
  }

  void mutate_slot(const Slot& slot) {
    Value& value = *slot.value;
    const bool may_be_none = !slot.in_list && slot.parameter->type.ends_with('?') && value.kind != Kind::none;
    if (may_be_none && value.kind != Kind::omitted && random_.one_in(2)) {
      value = {.kind = Kind::none};
      return;
    }
    switch (value.kind) {
      case Kind::tensor: return mutate_tensor(value.tensor);
      case Kind::list: return mutate_list(value);
      case Kind::boolean: value.number = Number::of_integer(value.number.real == 0 ? 1 : 0); return;
      case Kind::real: value.number = Number::of_real(edge_real()); return;
      case Kind::integer:
        if (const std::string type = base_type(slot.parameter->type); type == "int" || type == "Scalar")
          value = edge_integer(value.number.exact.value_or(0));
        return;
      case Kind::omitted:
      case Kind::none:
      case Kind::string: return fill_in(*slot.parameter, value);
      default: return;
    }
  }

  std::vector<Call>& calls_;
  Random& random_;
  std::vector<std::int64_t> sizes_;   ///< of every dimension of the original tensors
  std::vector<std::int64_t> counts_;  ///< those, and the tensors' element counts
  std::int64_t budget_ = 0;
};

}  // namespace

std::vector<Call> with_kept(std::vector<Call> calls, const std::vector<Call>& original, const Words& kept) {
  for (std::size_t step = 0; step < std::min(calls.size(), original.size()); ++step) {
    for (std::size_t i = 0; i < std::min(calls[step].values.size(), original[step].values.size()); ++i) {
      if (std::count(kept.begin(), kept.end(), calls[step].schema.arguments[i].name) != 0)
        calls[step].values[i] = original[step].values[i];
    }
  }
  return calls;
}

std::vector<Call> varied_calls(const std::vector<Call>& calls, Random& random) {
  for (int attempt = 0; attempt < 20; ++attempt) {
    std::vector<Call> varied = calls;
    Mutator mutator(varied, random);
    bool usable = true;
    for (int left = random.pick({1, 1, 1, 2, 2, 3, 4}); left > 0 && usable; --left) {
      mutator.mutate();
      usable = can_be_made(varied) && mutator.within_budget();
    }
    if (usable) return varied;
  }
  return calls;
}

}  // namespace memprobe

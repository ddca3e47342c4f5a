#include "supervisor/explore/equivalent_calls.h"

#include <algorithm>
#include <set>

#include "common/tensor/bind.h"
#include "common/tensor/shape.h"
#include "common/tensor/tensor_data.h"
#include "supervisor/explore/tensor_edits.h"

namespace memprobe {
namespace {

/// Those that most often show a fault come first.
constexpr std::array kOtherLayouts{Layout::strided, Layout::expanded, Layout::transposed, Layout::channels_last,
                                   Layout::offset};

std::vector<Parameter> input_parameters(const Schema& schema) {
  std::vector<Parameter> inputs = schema.arguments;
  std::erase_if(inputs, is_out_argument);
  return inputs;
}

/// The seed of a tensor goes by its position, so the inputs of `to` must start as those of `from` do.
Call with_schema(const Call& from, const Schema& to) {
  Call call{to, std::vector<Value>(to.arguments.size())};
  for (std::size_t i = 0; i < to.arguments.size(); ++i) {
    for (std::size_t j = 0; j < from.values.size(); ++j) {
      if (from.schema.arguments[j].name == to.arguments[i].name) call.values[i] = from.values[j];
    }
  }
  return call;
}

bool returns_what_is_written(const Schema& functional, const Schema& with_out) {
  const std::vector<Parameter> inputs = input_parameters(with_out);
  auto wanted = inputs.begin();
  for (const Parameter& parameter : functional.arguments) {
    const bool shared = wanted != inputs.end() && wanted->name == parameter.name && wanted->type == parameter.type &&
                        wanted->written == parameter.written;
    if (!shared && !(parameter.has_default && parameter.keyword_only)) return false;
    if (shared) ++wanted;
  }
  return wanted == inputs.end() && functional.returns.size() == with_out.arguments.size() - inputs.size();
}

std::vector<Slot> movable_slots(std::vector<Call>& calls, const Words& kept) {
  std::vector<Slot> slots = slots_of(calls);
  std::erase_if(slots, [&](const Slot& slot) {
    return slot.value->kind != Value::Kind::tensor || is_sparse(slot.value->tensor.layout) ||
           base_type(slot.parameter->type) != "Tensor" ||
           std::count(kept.begin(), kept.end(), slot.parameter->name) != 0;
  });
  return slots;
}

/// Leaves a tensor alone that the layout does not fit. One that is expanded keeps its rows equal, and stays so.
void move_to_layout(const Slot& slot, Layout layout) {
  TensorSpec& spec = slot.value->tensor;
  const bool repeats = stored_count(spec) != element_count(spec.shape);
  const bool listed = spec.fill == Fill::values && spec.values.size() > 1;
  // Equal rows would make nonsense of offsets and permutations.
  const bool ordered = holds_integers(spec.dtype) && (spec.fill == Fill::ascending || spec.fill == Fill::file);
  const bool may_repeat = !slot.parameter->written && !listed && !ordered;
  if (repeats || !layout_fits(layout, spec.shape.size()) || (layout == Layout::expanded && !may_repeat)) return;
  if (const TensorSpec moved = in_layout(spec, layout); is_rearranged(moved)) spec = moved;
}

}  // namespace

bool is_out_argument(const Parameter& parameter) { return parameter.written && parameter.keyword_only; }

std::optional<Schema> functional_overload(const Schema& with_out, const std::vector<Schema>& overloads) {
  if (std::none_of(with_out.arguments.begin(), with_out.arguments.end(), is_out_argument)) return std::nullopt;
  const auto found = std::find_if(overloads.begin(), overloads.end(),
                                  [&](const Schema& other) { return returns_what_is_written(other, with_out); });
  return found == overloads.end() ? std::nullopt : std::optional(*found);
}

Call without_outs(const Call& call, const Schema& functional) { return with_schema(call, functional); }

std::optional<Call> with_outs(const Call& functional, const Schema& with_out, const std::vector<Value>& returned) {
  Call call = with_schema(functional, with_out);
  auto next = returned.begin();
  for (std::size_t i = 0; i < call.values.size(); ++i) {
    const Parameter& parameter = with_out.arguments[i];
    if (is_out_argument(parameter) && next != returned.end()) call.values[i] = *next++;
    if (call.values[i].kind == Value::Kind::omitted && !parameter.has_default) return std::nullopt;
  }
  return call;
}

bool has_rearranged_tensor(std::vector<Call> calls) {
  const auto tensors = tensors_of(calls);
  return std::any_of(tensors.begin(), tensors.end(), [](const TensorSpec* spec) { return is_rearranged(*spec); });
}

bool same_values(std::vector<Call> a, std::vector<Call> b) {
  for (std::vector<Call>* calls : {&a, &b}) {
    for (TensorSpec* spec : tensors_of(*calls)) {
      if (!is_sparse(spec->layout) && stored_count(*spec) == element_count(spec->shape))
        *spec = in_layout(*spec, Layout::contiguous);
    }
  }
  return format_calls(a) == format_calls(b);
}

std::vector<std::vector<Call>> in_each_layout(const std::vector<Call>& calls, const Words& kept) {
  constexpr std::size_t kMaxMovedAlone = 8;
  std::vector<std::vector<Call>> all;
  std::set<Words> seen{format_calls(calls)};
  for (std::size_t alone = 0; alone <= kMaxMovedAlone; ++alone) {
    for (const Layout layout : kOtherLayouts) {
      std::vector<Call> moved = calls;
      const std::vector<Slot> slots = movable_slots(moved, kept);
      for (std::size_t i = 0; i < slots.size(); ++i) {
        if (alone == 0 || i + 1 == alone) move_to_layout(slots[i], layout);
      }
      if (seen.insert(format_calls(moved)).second) all.push_back(std::move(moved));
    }
  }
  return all;
}

std::vector<Call> in_any_layout(std::vector<Call> calls, const Words& kept, Random& random) {
  const std::vector<Slot> slots = movable_slots(calls, kept);
  for (int left = slots.empty() ? 0 : random.pick({1, 1, 2, 4}); left > 0; --left) {
    const Layout layout = kOtherLayouts.at(random.index(kOtherLayouts.size()));
    move_to_layout(random.pick(slots), layout);
  }
  return calls;
}

}  // namespace memprobe

#include "supervisor/probes/hunt/hunt_cases.h"

#include <algorithm>
#include <map>

#include "common/base/numbers.h"
#include "common/tensor/dtype.h"
#include "supervisor/explore/call_edits.h"
#include "supervisor/explore/equivalent_calls.h"
#include "supervisor/explore/tensor_edits.h"

namespace memprobe {
namespace {

constexpr std::uint64_t kLeastHuntBytes = 32 * kMiB;
constexpr double kTightSeconds = 0.5;

/// Listed integers are offsets, lengths or indices. They mean something only beside the sizes that they came with.
bool lists_integers(std::vector<Call> calls) {
  const auto tensors = tensors_of(calls);
  return std::any_of(tensors.begin(), tensors.end(), [](const TensorSpec* spec) {
    return holds_integers(spec->dtype) &&
           (spec->fill == Fill::file || (spec->fill == Fill::values && spec->values.size() > 1));
  });
}

/// Whether each tensor has its rank still, and sizes that two tensors shared still agree. An operator that checks
/// little would otherwise let a well-formed call shrink into a malformed one.
bool keeps_sizes_in_step(std::vector<Call> before, std::vector<Call> after) {
  const auto old_tensors = tensors_of(before);
  const auto tensors = tensors_of(after);
  if (tensors.size() != old_tensors.size()) return true;  // it only leaves some out
  std::map<std::pair<std::size_t, std::int64_t>, std::int64_t>
      became;  // by the position from the back, and the old size
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const Shape& old_shape = old_tensors[i]->shape;
    const Shape& shape = tensors[i]->shape;
    if (shape.size() != old_shape.size()) return false;
    for (std::size_t d = 0; d < shape.size(); ++d) {
      if (became.try_emplace({shape.size() - d, old_shape[d]}, shape[d]).first->second != shape[d]) return false;
    }
  }
  return true;
}

std::vector<Case> smaller_in_class(const HuntCall& larger, const OperatorUnderTest& tested, const Settings& settings) {
  const bool equivalent = larger.input_class == InputClass::equivalent;
  const bool keeps_values = equivalent && lists_integers(larger.calls);
  std::vector<Case> cases;
  HuntCall smaller = larger;
  for (std::vector<Call>& one : smaller_calls(larger.calls)) {
    const std::vector<Call>& calls = smaller.calls = with_kept(std::move(one), larger.calls, settings.keep);
    if (calls.size() == larger.calls.size() && (!keeps_values || same_values(calls, larger.calls)) &&
        (!equivalent ||
         (keeps_sizes_in_step(larger.calls, calls) && (tested.functional || has_rearranged_tensor(calls)))))
      cases.push_back(case_for(smaller, tested, settings));
  }
  return cases;
}

Case plain_twin(const HuntCall& hunt_call, const OperatorUnderTest& tested, const Settings& settings) {
  Case planned = case_for(hunt_call, tested, settings);
  auto& request = std::get<OperatorRequest>(planned.work);
  request.program = plain_program(request.program, tested.functional);
  request.plain.reset();
  return planned;
}

}  // namespace

Case case_for(const HuntCall& hunt_call, const OperatorUnderTest& tested, const Settings& settings) {
  const bool through_out = tested.functional && hunt_call.purpose != HuntCall::Purpose::outputs;
  const bool compares = hunt_call.compares || hunt_call.input_class == InputClass::equivalent ||
                        (hunt_call.input_class == InputClass::given && has_rearranged_tensor(hunt_call.calls));
  Case planned = call_case(hunt_call.calls, {hunt_call.backward, compares},
                           through_out ? tested.functional : std::nullopt, settings);
  planned.label.subcommand = "op";
  planned.rules.input_class = hunt_call.input_class;
  auto& request = std::get<OperatorRequest>(planned.work);
  request.describes_outputs = hunt_call.purpose == HuntCall::Purpose::outputs;
  planned.family = {};
  if (hunt_call.input_class == InputClass::given) return planned;

  planned.family.smaller = [hunt_call, &tested, &settings] { return smaller_in_class(hunt_call, tested, settings); };
  if (hunt_call.input_class == InputClass::equivalent)
    planned.family.twin = [hunt_call, &tested, &settings] { return plain_twin(hunt_call, tested, settings); };
  planned.rules.origin = Origin::variation;
  request.program.max_memory_bytes = std::min(
      settings.max_memory_bytes, std::max(kLeastHuntBytes, saturating_multiply(planned.launch.memory_bytes, 64)));
  if (request.plain) request.plain->max_memory_bytes = request.program.max_memory_bytes;
  if (request.on_cpu) request.on_cpu->max_memory_bytes = request.program.max_memory_bytes;
  planned.launch.tight_seconds = kTightSeconds + static_cast<double>(planned.launch.memory_bytes) / kMiB;
  return planned;
}

}  // namespace memprobe

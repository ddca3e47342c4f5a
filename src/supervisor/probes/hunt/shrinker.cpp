#include "supervisor/probes/hunt/shrinker.h"

#include <algorithm>
#include <map>

#include "common/base/numbers.h"
#include "common/tensor/dtype.h"
#include "supervisor/explore/call_edits.h"
#include "supervisor/explore/equivalent_calls.h"
#include "supervisor/explore/tensor_edits.h"
#include "supervisor/verdict/cause.h"

namespace memprobe {
namespace {

/// A count and not a time, so that a seed gives the same report on every machine.
constexpr std::size_t kMaxShrinkTries = 40;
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
  if (hunt_call.input_class == InputClass::given) return planned;

  planned.rules.origin = Origin::variation;
  request.program.max_memory_bytes = std::min(
      settings.max_memory_bytes, std::max(kLeastHuntBytes, saturating_multiply(planned.launch.memory_bytes, 64)));
  if (request.plain) request.plain->max_memory_bytes = request.program.max_memory_bytes;
  planned.launch.tight_seconds = kTightSeconds + static_cast<double>(planned.launch.memory_bytes) / kMiB;
  return planned;
}

Shrinker::Shrinker(HuntCall hunt_call, Result result, const OperatorUnderTest& tested, const Settings& settings)
    : tested_(tested),
      settings_(settings),
      stage_(hunt_call.input_class == InputClass::equivalent ? Stage::class_twin : Stage::smaller),
      found_(std::move(hunt_call)),
      result_(std::move(result)),
      cause_(cause_in_operator(result_.findings.at(0))),
      smallest_(found_),
      tried_{format_calls(found_.calls)} {
  list_smaller();
}

void Shrinker::list_smaller() {
  candidates_.clear();
  // Each try at a hang costs a whole timeout.
  if (found_.input_class == InputClass::given || result_.findings[0].kind == FindingKind::hang) return;
  const bool equivalent = found_.input_class == InputClass::equivalent;
  const bool keeps_values = equivalent && lists_integers(smallest_.calls);
  for (std::vector<Call>& calls : smaller_calls(smallest_.calls)) {
    calls = with_kept(std::move(calls), smallest_.calls, settings_.keep);
    if (calls.size() == smallest_.calls.size() && (!keeps_values || same_values(calls, smallest_.calls)) &&
        (!equivalent ||
         (keeps_sizes_in_step(smallest_.calls, calls) && (tested_.functional || has_rearranged_tensor(calls)))))
      candidates_.push_back(std::move(calls));
  }
}

Case Shrinker::twin_of(const HuntCall& hunt_call) const {
  Case planned = case_for(hunt_call, tested_, settings_);
  auto& request = std::get<OperatorRequest>(planned.work);
  request.program = plain_program(request.program, tested_.functional);
  request.plain.reset();
  planned.rules.needs_no_proof = [](const Result&) { return true; };
  return planned;
}

std::optional<Case> Shrinker::next(bool hurry) {
  if (stage_ == Stage::class_twin) return twin_of(found_);
  if (stage_ == Stage::smaller_twin) return twin_of(candidate_);
  for (; stage_ == Stage::smaller && !candidates_.empty() && !hurry && tried_.size() <= kMaxShrinkTries;
       candidates_.pop_front()) {
    if (!tried_.insert(format_calls(candidates_.front())).second) continue;
    candidate_ = smallest_;
    candidate_.calls = candidates_.front();
    Case planned = case_for(candidate_, tested_, settings_);
    planned.rules.needs_no_proof = [](const Result&) { return true; };
    return planned;
  }
  if (stage_ == Stage::done || format_calls(smallest_.calls) == format_calls(found_.calls)) return std::nullopt;
  stage_ = Stage::confirm;
  return case_for(smallest_, tested_, settings_);
}

void Shrinker::take(Result result) {
  const bool clean = result.status == Status::pass;
  const bool same = !result.findings.empty() && cause_in_operator(result.findings[0]) == cause_;
  const Stage stage = std::exchange(stage_, Stage::smaller);
  if (stage == Stage::class_twin) {
    if (!clean) found_ = smallest_ = {found_.calls, found_.purpose, InputClass::arbitrary, found_.backward, true};
    list_smaller();
  } else if (stage == Stage::confirm) {
    stage_ = Stage::done;
    if (!same) return;
    result.notes.push_back("shrunk from " + abbreviate(shell_command(format_calls(found_.calls)), 400));
    found_ = smallest_;
    result_ = std::move(result);
  } else if (stage == Stage::smaller && same && found_.input_class == InputClass::equivalent) {
    stage_ = Stage::smaller_twin;
  } else if (stage == Stage::smaller ? same : clean) {
    smallest_ = candidate_;
    list_smaller();
  }
}

}  // namespace memprobe

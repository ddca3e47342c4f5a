#include "supervisor/engine/sweep.h"

#include <algorithm>
#include <map>
#include <set>

#include "common/base/names.h"
#include "common/base/numbers.h"
#include "common/tensor/bind.h"
#include "supervisor/explore/call_edits.h"
#include "supervisor/explore/equivalent_calls.h"
#include "supervisor/process/process.h"
#include "supervisor/verdict/cause.h"
#include "supervisor/verdict/judge.h"

namespace memprobe {
namespace {

constexpr std::size_t kDrawsPerCase = 20;
constexpr std::uint64_t kLeastMemoryBytes = 256 * kMiB;
constexpr int kPatientRetries = 2;
constexpr double kShrinkSeconds = 20;

bool is_hang(const Result& result) { return !result.findings.empty() && result.findings[0].kind == FindingKind::hang; }

/// Whether the variation leaves alone what `--keep` names.
bool keeps_arguments(const Case& variation, const Case& original, const Settings& settings) {
  const Program* varied = program_of(variation.work);
  const Program* program = program_of(original.work);
  return settings.keep.empty() || varied == nullptr || program == nullptr ||
         format_calls(with_kept(varied->calls, program->calls, settings.keep)) == format_calls(varied->calls);
}

InputClass class_of(const Case& variation, const Outcome& original) {
  const Program* varied = program_of(variation.work);
  const Program* program = program_of(original.planned.work);
  const bool equivalent = original.result.status == Status::pass && varied != nullptr && program != nullptr &&
                          same_values(varied->calls, program->calls);
  return equivalent ? InputClass::equivalent : InputClass::arbitrary;
}

void limit_variation(Case& variation, const Outcome& original, const Settings& settings, SweepPace pace) {
  variation.rules.origin = Origin::variation;
  if (settings.sweep != 0) variation.rules.input_class = class_of(variation, original);
  if (Program* program = program_of(variation.work)) {
    program->max_memory_bytes =
        std::min(settings.max_memory_bytes,
                 std::max(kLeastMemoryBytes, saturating_multiply(original.planned.launch.memory_bytes, 64)));
  }
  const double tight = 1 + 100 * original.result.metrics.value("call_seconds", 0.0) +
                       static_cast<double>(variation.launch.memory_bytes) / (16 * kMiB);
  if (!pace.slow_first_call && tight < timeout_seconds(variation, settings, pace.slowdown))
    variation.launch.timeout_seconds = tight;
}

const Finding* with_cause(const Result& result, const std::string& cause) {
  const auto found = std::find_if(result.findings.begin(), result.findings.end(),
                                  [&](const Finding& finding) { return cause_of(finding) == cause; });
  return found == result.findings.end() ? nullptr : &*found;
}

std::string causes_of(const Result& result) {
  std::string causes;
  for (const Finding& finding : result.findings) causes += cause_of(finding) + "\n";
  return causes;
}

class Variations {
 public:
  Variations(const Outcomes& originals, std::size_t count, const Settings& settings, SweepPace pace)
      : settings_(settings), pace_(pace), random_(settings.seed), left_(count) {
    for (const Outcome& original : originals) {
      is_new(original.planned);
      if (original.planned.family.vary && original.result.status != Status::error) seeds_.push_back(&original);
    }
    const bool has_thresholds = !seeds_.empty() && seeds_[0]->planned.family.thresholds;
    for (Case& threshold : has_thresholds ? seeds_[0]->planned.family.thresholds() : std::vector<Case>()) {
      threshold.rules.input_class = InputClass::arbitrary;
      if (keeps_arguments(threshold, seeds_[0]->planned, settings) && is_new(threshold))
        thresholds_.push_back(std::move(threshold));
    }
    most_draws_ = seeds_.empty() ? 0 : kDrawsPerCase * (count + thresholds_.size());
  }

  std::optional<Case> operator()() {
    if (next_threshold_ < thresholds_.size()) return std::move(thresholds_[next_threshold_++]);
    while (left_ > 0 && draws_ < most_draws_) {
      const Outcome& original = *seeds_[draws_++ % seeds_.size()];
      Case variation = original.planned.family.vary(random_);
      if (!keeps_arguments(variation, original.planned, settings_) || !is_new(variation)) continue;
      limit_variation(variation, original, settings_, pace_);
      --left_;
      return variation;
    }
    return std::nullopt;
  }

 private:
  bool is_new(const Case& planned) { return seen_.insert(stable_hash(shell_command(planned.label.words))).second; }

  const Settings& settings_;
  SweepPace pace_;
  Random random_;
  std::size_t left_;
  std::vector<const Outcome*> seeds_;
  std::set<std::uint64_t> seen_;
  std::vector<Case> thresholds_;
  std::size_t next_threshold_ = 0;
  std::size_t draws_ = 0;
  std::size_t most_draws_ = 0;
};

}  // namespace

CaseSource variations(const Outcomes& originals, std::size_t count, const Settings& settings, SweepPace pace) {
  return Variations(originals, count, settings, pace);
}

void settle_slow_cases(Outcomes& outcomes, const RunCase& run, const Settings& settings) {
  int retries = kPatientRetries;
  for (auto& [planned, result] : outcomes) {
    if (planned.rules.origin != Origin::variation || !planned.launch.timeout_seconds || !is_hang(result)) continue;
    planned.launch.timeout_seconds.reset();
    if (retries-- > 0) {
      result = run(planned);
      if (is_hang(result)) retries = 0;
    } else {
      result = not_run(planned,
                       {Obstacle::over_budget,
                        "it takes far longer than the case that was given, and the sweep did not wait for it"},
                       settings);
    }
  }
}

void fold_findings(Outcomes& outcomes) {
  Outcomes kept;
  std::map<std::string, std::size_t> first_of;
  for (; !outcomes.empty(); outcomes.pop_front()) {
    Outcome& outcome = outcomes.front();
    if (outcome.result.status == Status::fail) {
      const auto [first, is_new] = first_of.try_emplace(causes_of(outcome.result), kept.size());
      if (!is_new) {
        for (Finding& finding : kept[first->second].result.findings) ++finding.count;
        continue;
      }
    }
    kept.push_back(std::move(outcome));
  }
  outcomes = std::move(kept);
}

void shrink(Outcome& outcome, const RunCase& run, const Settings& settings, SweepPace pace) {
  // Each try at a hang costs a whole timeout, and a smaller case that ends says little.
  if (outcome.result.findings.empty() || !outcome.planned.family.smaller || is_hang(outcome.result)) return;
  const std::string cause = cause_of(outcome.result.findings[0]);
  const std::uint64_t count = outcome.result.findings[0].count;
  const Words original = outcome.planned.label.words;
  const InputClass found_on = outcome.result.input_class.value_or(InputClass::arbitrary);
  const auto deadline = seconds_from_now(kShrinkSeconds);
  std::set<Words> tried{original};
  for (bool improved = true; improved;) {
    improved = false;
    for (Case& candidate : outcome.planned.family.smaller()) {
      if (improved || Clock::now() > deadline || !tried.insert(candidate.label.words).second) continue;
      if (!keeps_arguments(candidate, outcome.planned, settings)) continue;
      limit_variation(candidate, outcome, settings, pace);
      Result result = run(candidate);
      improved = with_cause(result, cause) != nullptr;
      if (improved) outcome = {std::move(candidate), std::move(result)};
    }
  }
  for (Finding& finding : outcome.result.findings) finding.count = count;
  if (outcome.planned.label.words != original)
    outcome.result.notes.push_back(
        "shrunk from " + abbreviate(shell_command(original), 400) +
        (found_on == InputClass::arbitrary ? "" : ", which is " + name_of(found_on) + " input"));
  if (Clock::now() > deadline)
    outcome.result.notes.emplace_back("shrinking ran out of time, so a smaller case may exist");
}

}  // namespace memprobe

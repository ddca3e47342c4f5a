#include "supervisor/engine/sweep.h"

#include <fmt/format.h>

#include <algorithm>
#include <deque>
#include <map>
#include <set>

#include "common/base/numbers.h"
#include "common/tensor/bind.h"
#include "supervisor/explore/call_edits.h"
#include "supervisor/explore/equivalent_calls.h"
#include "supervisor/explore/shrinker.h"
#include "supervisor/verdict/fingerprint.h"

namespace memprobe {
namespace {

constexpr std::size_t kDrawsPerCase = 20;
constexpr std::uint64_t kLeastMemoryBytes = 256 * kMiB;
constexpr int kPatientRetries = 2;
/// Under a slow detector there are fewer.
constexpr double kShrinkTries = 600;

/// Adding to it moves none.
using Outcomes = std::deque<Outcome>;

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

/// Nobody asked for this case, so it has a tight limit on time and memory, and is a `skip` when it passes that.
void limit_variation(Case& variation, const Outcome& original, const Settings& settings,
                     const DetectorTraits& detector) {
  variation.rules.origin = Origin::variation;
  if (settings.sweep != 0) variation.rules.input_class = class_of(variation, original);
  if (Program* program = program_of(variation.work)) {
    program->max_memory_bytes =
        std::min(settings.max_memory_bytes,
                 std::max(kLeastMemoryBytes, saturating_multiply(original.planned.launch.memory_bytes, 64)));
  }
  const double tight = 1 + 100 * original.result.metrics.value("call_seconds", 0.0) +
                       static_cast<double>(variation.launch.memory_bytes) / (16 * kMiB);
  if (!detector.slow_to_start && tight < timeout_seconds(variation, settings, detector.slowdown))
    variation.launch.tight_seconds = tight / detector.slowdown;  // the call was timed under that detector
}

/// Up to `count` distinct edge cases around the outcomes' cases; fewer when there are no more. The device's thresholds
/// come on top.
class Variations {
 public:
  Variations(const Outcomes& originals, std::size_t count, const Settings& settings, const DetectorTraits& detector)
      : settings_(settings), detector_(detector), random_(settings.seed), left_(count) {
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

  std::optional<Case> next() {
    if (next_threshold_ < thresholds_.size()) return std::move(thresholds_[next_threshold_++]);
    while (left_ > 0 && draws_ < most_draws_) {
      const Outcome& original = *seeds_[draws_++ % seeds_.size()];
      Case variation = original.planned.family.vary(random_);
      if (!keeps_arguments(variation, original.planned, settings_) || !is_new(variation)) continue;
      limit_variation(variation, original, settings_, detector_);
      --left_;
      return variation;
    }
    return std::nullopt;
  }

 private:
  bool is_new(const Case& planned) { return seen_.insert(stable_hash(shell_command(planned.label.words))).second; }

  const Settings& settings_;
  const DetectorTraits& detector_;
  Random random_;
  std::size_t left_;
  std::vector<const Outcome*> seeds_;
  std::set<std::uint64_t> seen_;
  std::vector<Case> thresholds_;
  std::size_t next_threshold_ = 0;
  std::size_t draws_ = 0;
  std::size_t most_draws_ = 0;
};

void fold_findings(Outcomes& outcomes) {
  Outcomes kept;
  std::map<Words, std::size_t> first_of;
  for (; !outcomes.empty(); outcomes.pop_front()) {
    Outcome& outcome = outcomes.front();
    if (outcome.result.status == Status::fail) {
      Words causes;
      for (const Finding& finding : outcome.result.findings) causes.push_back(fingerprint(finding));
      const auto [first, is_new] = first_of.try_emplace(causes, kept.size());
      if (!is_new) {
        for (Finding& finding : kept[first->second].result.findings) ++finding.count;
        continue;
      }
    }
    kept.push_back(std::move(outcome));
  }
  outcomes = std::move(kept);
}

class Sweep final : public Search {
 public:
  Sweep(std::vector<Case> cases, const Settings& settings, const DetectorTraits& detector, const Progress& progress)
      : given_(std::move(cases)), settings_(settings), detector_(detector), progress_(progress) {
    for (Case& planned : given_)
      planned.rules.input_class = settings.sweep != 0 ? std::optional(InputClass::given) : std::nullopt;
    progress_(0, total());
  }

  /// A stage begins when all cases of the last have ended. The first two run many at once.
  std::optional<Case> next() override {
    std::optional<Case> planned;
    while (stage_ != Stage::done && !(planned = next_of_stage()) && running_ == 0) begin_next_stage();
    if (planned && stage_ <= Stage::variations) outcomes_.emplace_back();
    running_ += planned ? 1 : 0;
    return planned;
  }

  void take(std::size_t number, Outcome outcome) override {
    --running_;
    if (stage_ == Stage::shrinking) return shrinker_.value().take(std::move(outcome.result));
    if (stage_ == Stage::slow_cases) {
      patient_retries_ = is_hang(outcome.result) ? 0 : patient_retries_ - 1;
      *std::ranges::find_if(outcomes_, is_too_slow) = std::move(outcome);
      return;
    }
    // Such a case is never run again, and what it takes to run one is several times its result.
    if (Case& planned = outcome.planned;
        stage_ == Stage::variations && outcome.result.findings.empty() && !is_too_slow(outcome))
      planned = {{.name = planned.label.name, .words = planned.label.words}};
    outcomes_[number - reported_] = std::move(outcome);
    for (ended_early_.insert(number); ended_early_.erase(ended_) != 0;) ++ended_;
    progress_(ended_, std::max(total(), outcomes_.size()));
    for (; !shrinks() && reported_ < ended_; ++reported_) report_first();
  }

  std::vector<Outcome> ready() override { return std::exchange(ready_, {}); }

 private:
  enum class Stage { given, variations, slow_cases, shrinking, done };

  static bool is_too_slow(const Outcome& outcome) { return outcome.result.too_slow; }
  [[nodiscard]] bool shrinks() const { return settings_.sweep != 0 || settings_.shrink; }
  [[nodiscard]] std::size_t total() const { return std::max<std::size_t>(given_.size(), settings_.sweep); }

  void begin_next_stage() {
    stage_ = static_cast<Stage>(static_cast<int>(stage_) + 1);
    if (settings_.sweep == 0) return;
    if (stage_ == Stage::variations) variations_.emplace(outcomes_, total() - given_.size(), settings_, detector_);
    if (stage_ == Stage::shrinking) fold_findings(outcomes_);
  }

  std::optional<Case> next_of_stage() {
    if (stage_ == Stage::given)
      return next_given_ < given_.size() ? std::optional(std::move(given_[next_given_++])) : std::nullopt;
    if (stage_ == Stage::variations) return variations_ ? variations_->next() : std::nullopt;
    if (running_ != 0) return std::nullopt;
    return stage_ == Stage::slow_cases ? next_slow_case() : next_smaller_case();
  }

  std::optional<Case> next_slow_case() {
    const auto slow = std::ranges::find_if(outcomes_, is_too_slow);
    if (patient_retries_ == 0 || slow == outcomes_.end()) return std::nullopt;
    slow->planned.launch.tight_seconds.reset();
    return slow->planned;
  }

  std::optional<Case> next_smaller_case() {
    for (; !outcomes_.empty(); report_first()) {
      Outcome& found = outcomes_.front();
      if (found.result.findings.empty()) continue;
      const auto tries = static_cast<std::size_t>(kShrinkTries / detector_.slowdown);
      if (!shrinker_) {
        shrinker_.emplace(found, tries, [this, &found](Case& candidate) {
          limit_variation(candidate, found, settings_, detector_);
          return keeps_arguments(candidate, found.planned, settings_);
        });
      }
      if (std::optional<Case> planned = shrinker_->next()) return planned;
      found = std::move(shrinker_->outcome());
      if (shrinker_->ran_out_of_tries())
        found.result.notes.push_back(
            fmt::format("shrinking stopped after {} tries, so a smaller case may exist", tries));
      shrinker_.reset();
    }
    return std::nullopt;
  }

  void report_first() {
    ready_.push_back(std::move(outcomes_.front()));
    outcomes_.pop_front();
  }

  std::vector<Case> given_;
  const Settings& settings_;
  const DetectorTraits& detector_;
  const Progress& progress_;
  Stage stage_ = Stage::given;
  std::size_t next_given_ = 0;
  std::size_t running_ = 0;
  Outcomes outcomes_;  ///< of the cases from `reported_` on; empty for those that are running
  std::size_t reported_ = 0;
  std::size_t ended_ = 0;  ///< all cases before this one
  std::set<std::size_t> ended_early_;
  std::optional<Variations> variations_;
  int patient_retries_ = kPatientRetries;
  std::optional<Shrinker> shrinker_;  ///< of the first outcome
  std::vector<Outcome> ready_;
};

}  // namespace

std::unique_ptr<Search> sweep(std::vector<Case> cases, const Settings& settings, const DetectorTraits& detector,
                              const Progress& progress) {
  return std::make_unique<Sweep>(std::move(cases), settings, detector, progress);
}

}  // namespace memprobe

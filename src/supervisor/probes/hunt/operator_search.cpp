#include "supervisor/probes/hunt/operator_search.h"

#include <fmt/format.h>

#include <map>

#include "common/base/names.h"
#include "supervisor/explore/shrinker.h"
#include "supervisor/probes/hunt/call_generator.h"
#include "supervisor/probes/hunt/hunt_cases.h"
#include "supervisor/verdict/device_refusals.h"
#include "supervisor/verdict/fingerprint.h"
#include "supervisor/verdict/judge.h"

namespace memprobe {
namespace {

/// Without a limit on cases, an operator that has refused this many is left.
constexpr std::uint64_t kMaxGuesses = 5000;
/// How far reaching an operator, and shrinking a finding, may overdraw its share of the time.
constexpr double kGuessingShares = 4;
constexpr double kShrinkingShares = 8;
/// An operator is left after this many slow cases or errors, or this many faults in a row that show nothing new. Each
/// costs as much as a hundred other cases.
constexpr std::uint64_t kMaxSlowCases = 4;
constexpr std::uint64_t kMaxErrors = 4;
constexpr std::uint64_t kMaxRepeats = 24;
/// A device-side assert costs a new process and a new context.
constexpr std::uint64_t kMaxDeviceAsserts = 8;
constexpr std::size_t kMaxShrinkTries = 40;

class OperatorSearch final : public Search {
 public:
  OperatorSearch(OperatorUnderTest tested, CaseLabel label, SearchBudget budget, const Settings& settings)
      : tested_(std::move(tested)),
        label_(std::move(label)),
        budget_(budget),
        settings_(settings),
        generator_(tested_, settings) {}

  std::optional<Case> next() override {
    if (unclassed_) return without_proof(unclassed_->planned.family.twin());
    if (auto planned = shrinker_ ? shrinker_->next(has_used(kShrinkingShares)) : std::nullopt) return planned;
    end_shrinking();
    if (!patient_) hunt_call_ = may_go_on() ? generator_.next() : std::nullopt;
    if (!hunt_call_) return std::nullopt;
    Case planned = case_for(*hunt_call_, tested_, settings_);
    if (std::exchange(patient_, false)) planned.launch.tight_seconds.reset();
    planned.rules.needs_no_proof = [this](const Result& result) {
      return hunt_call_->purpose == HuntCall::Purpose::outputs ||
             found_.contains({hunt_call_->input_class, fingerprint(result.findings[0])});
    };
    return planned;
  }

  void take(std::size_t /*number*/, Outcome outcome) override {
    Result& result = outcome.result;
    if (unclassed_) return settle_class(result);
    if (shrinker_) return shrinker_->take(std::move(result));
    patient_ = result.too_slow && deserves_patience();
    if (patient_) return;
    ++cases_;
    generator_.learn(*hunt_call_, result);
    slow_cases_ += result.too_slow || is_hang(result) ? 1 : 0;
    if (result.status == Status::error) return take_error(result);
    if (result.status == Status::rejected) {
      ++rejected_;
      device_asserts_ += result.device_assert ? 1 : 0;
      last_refusal_ = result.reason;
    } else if (result.status == Status::skip) {
      ++skipped_;
      if (last_refusal_.empty()) last_refusal_ = result.reason;
    } else if (hunt_call_->purpose == HuntCall::Purpose::outputs) {
      repeats_ += result.status == Status::fail ? 1 : 0;  // that overload has a hunt of its own
    } else if (result.status == Status::pass) {
      take_pass(result);
    } else if (!count_repeat(result)) {
      outcome.planned.family.twin ? void(unclassed_ = std::move(outcome))
                                  : void(shrinker_.emplace(std::move(outcome), kMaxShrinkTries));
    }
  }

  std::vector<Outcome> findings() override {
    end_shrinking();
    std::vector<Outcome> outcomes;
    for (auto& [key, outcome] : found_) outcomes.push_back(std::move(outcome));
    if (!outcomes.empty()) outcomes[0].result.cases = cases_;
    return outcomes;
  }

  std::vector<Outcome> ready() override {
    if (hunt_call_) return {};
    std::vector<Outcome> outcomes = findings();
    // A fault that comes and goes beside a confirmed one is most likely its doing.
    if (!outcomes.empty() && (!error_ || error_->obstacle == Obstacle::not_repeatable)) return outcomes;
    const Case whole{.label = label_, .rules = {.origin = Origin::variation}};
    Result result = error_ ? not_run(whole, *error_, settings_)
                           : (passed_ == 0 ? not_run(whole, why_unreached(), settings_) : pass(whole));
    result.metrics = {{"cases", cases_},
                      {"passed_cases", passed_},
                      {"rejected_cases", rejected_},
                      {"skipped_cases", skipped_},
                      {"given_cases", given_},
                      {"equivalent_cases", equivalent_},
                      {"backward_cases", backward_}};
    if (settings_.on_back_end()) result.metrics["fallback_cases"] = fallbacks_;
    if (outcomes.empty()) result.cases = cases_;
    outcomes.push_back({whole, std::move(result)});
    return outcomes;
  }

 private:
  [[nodiscard]] bool has_used(double shares) const {
    return Clock::now() > budget_.end_of_hunt ||
           (budget_.seconds && seconds_since(started_) > shares * *budget_.seconds);
  }

  [[nodiscard]] bool may_go_on() const {
    if (gave_up_ || Clock::now() > budget_.end_of_hunt) return false;
    if (generator_.has_given_left()) return true;
    if (cases_ >= budget_.cases || slow_cases_ >= kMaxSlowCases || repeats_ >= kMaxRepeats ||
        device_asserts_ >= kMaxDeviceAsserts)
      return false;
    if (generator_.has_base() || !found_.empty()) return !has_used(1);
    return !has_used(kGuessingShares) && (budget_.cases != UINT64_MAX || cases_ < kMaxGuesses);
  }

  /// A slow case is mostly just large. The first one that is not gets the full timeout, if the hunt can afford that.
  bool deserves_patience() {
    constexpr double kLeastSecondsLeft = 30;
    return hunt_call_->purpose != HuntCall::Purpose::outputs && !has_huge_number(hunt_call_->calls) &&
           (!budget_.seconds || -seconds_since(budget_.end_of_hunt) > kLeastSecondsLeft) &&
           !std::exchange(was_patient_, true);
  }

  void take_error(const Result& result) {
    const Obstacle obstacle = result.obstacle.value_or(Obstacle::failed);
    gave_up_ = obstacle == Obstacle::detector_failed || obstacle == Obstacle::broken_torch ||
               obstacle == Obstacle::no_gpu || ++errors_ == kMaxErrors;
    if (!error_ || error_->obstacle == Obstacle::not_repeatable)
      error_ = {obstacle == Obstacle::over_budget || obstacle == Obstacle::cannot_call ? Obstacle::failed : obstacle,
                fmt::format("{}; the call was {}", result.reason, abbreviate(result.title, 300))};
  }

  void take_pass(const Result& result) {
    ++passed_;
    given_ += hunt_call_->input_class == InputClass::given ? 1 : 0;
    equivalent_ += hunt_call_->input_class == InputClass::equivalent ? 1 : 0;
    backward_ += hunt_call_->backward ? 1 : 0;
    for (const Finding& finding : result.expected_findings) ignored_.try_emplace(fingerprint(finding), finding);
    append(sample_.detectors, result.detectors);
    append(sample_.cpu_fallbacks, result.cpu_fallbacks);
    fallbacks_ += result.cpu_fallbacks.empty() ? 0 : 1;
    sample_.detector_summary = result.detector_summary;
    sample_.torch = result.torch;
  }

  /// A call is equivalent input only if its plain twin passes.
  void settle_class(const Result& of_twin) {
    Outcome found = std::exchange(unclassed_, std::nullopt).value();
    if (of_twin.status != Status::pass) {
      hunt_call_ = {hunt_call_->calls, hunt_call_->purpose, InputClass::arbitrary, hunt_call_->backward, true};
      found.planned = case_for(*hunt_call_, tested_, settings_);
      found.result.input_class = InputClass::arbitrary;
    }
    if (!count_repeat(found.result)) shrinker_.emplace(std::move(found), kMaxShrinkTries);
  }

  bool count_repeat(const Result& result) {
    const auto known = found_.find({hunt_call_->input_class, fingerprint(result.findings.at(0))});
    repeats_ = known == found_.end() ? 0 : repeats_ + 1;
    if (known == found_.end()) return false;
    for (Finding& finding : known->second.result.findings) ++finding.count;
    return true;
  }

  void end_shrinking() {
    if (!shrinker_) return;
    const HuntCall& hunt_call = hunt_call_.value();
    Outcome outcome = std::move(shrinker_->outcome());
    const Finding& finding = outcome.result.findings.at(0);
    const std::string cause = fingerprint(finding);
    // The id names the bug and not the call, which another seed or budget would change.
    outcome.planned.label.name = fmt::format("{},{},{},{:08x}", label_.name, name_of(hunt_call.input_class),
                                             name_of(finding.kind), stable_hash(cause) >> 32U);
    outcome.result.params["op"] = label_.name;
    outcome.result.input_class = hunt_call.input_class;
    found_.emplace(std::pair(hunt_call.input_class, cause), std::move(outcome));
    shrinker_.reset();
  }

  [[nodiscard]] Trouble why_unreached() const {
    if (cases_ == 0) return {Obstacle::over_budget, "--minutes ran out before its turn"};
    return {Obstacle::cannot_call,
            fmt::format("none of {} reached its kernel{}", counted(cases_, "call"),
                        last_refusal_.empty() ? "" : "; the last refusal was: " + abbreviate(last_refusal_, 400))};
  }

  Result pass(const Case& whole) {
    Result result = describe(whole);
    result.status = Status::pass;
    result.input_class = given_ != 0 ? InputClass::given : InputClass::arbitrary;
    result.torch = sample_.torch;
    result.detectors = sample_.detectors;
    result.detector_summary = sample_.detector_summary;
    result.summary = fmt::format("{} of {} returned", passed_, counted(cases_, "case"));
    name_fallbacks(sample_.cpu_fallbacks, result);
    if (device_asserts_ >= kMaxDeviceAsserts)
      result.notes.push_back(
          fmt::format("it was left after {} device-side asserts, as each ends a process", device_asserts_));
    for (auto& [cause, finding] : ignored_) result.expected_findings.push_back(std::move(finding));
    return result;
  }

  OperatorUnderTest tested_;
  CaseLabel label_;
  SearchBudget budget_;
  const Settings& settings_;
  Clock::time_point started_ = Clock::now();
  CallGenerator generator_;
  std::optional<HuntCall> hunt_call_;  ///< none at the end
  bool patient_ = false;               ///< `hunt_call_` is to run again, with the full timeout
  bool was_patient_ = false;
  bool gave_up_ = false;
  std::optional<Outcome> unclassed_;  ///< a finding that waits for its twin
  std::optional<Shrinker> shrinker_;
  std::map<std::pair<InputClass, std::string>, Outcome> found_;  ///< by class and cause
  std::map<std::string, Finding> ignored_;                       ///< by cause
  std::optional<Trouble> error_;
  std::string last_refusal_;
  Result sample_;  ///< what the passing cases say of LibTorch and the detectors
  std::uint64_t cases_ = 0, passed_ = 0, rejected_ = 0, skipped_ = 0, errors_ = 0, slow_cases_ = 0, repeats_ = 0;
  std::uint64_t device_asserts_ = 0;
  std::uint64_t given_ = 0, equivalent_ = 0, backward_ = 0, fallbacks_ = 0;  ///< of those that passed
};

}  // namespace

std::unique_ptr<Search> search_operator(OperatorUnderTest tested, CaseLabel label, SearchBudget budget,
                                        const Settings& settings) {
  return std::make_unique<OperatorSearch>(std::move(tested), std::move(label), budget, settings);
}

}  // namespace memprobe

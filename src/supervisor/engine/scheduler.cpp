#include "supervisor/engine/scheduler.h"

#include "supervisor/process/machine.h"
#include "supervisor/verdict/judge.h"

namespace memprobe {
namespace {

/// A case without findings is never run again, and what it takes to run one is several times its result.
void drop_request(Outcome& outcome) {
  Case& planned = outcome.planned;
  if (outcome.result.findings.empty()) planned = {{.name = planned.label.name, .words = planned.label.words}};
}

/// Whatever runs into the limit sees only that an allocation or a mapping failed.
void mention_address_space(Result& result) {
  const auto limit = result.status == Status::error ? address_space_limit_bytes() : std::nullopt;
  if (limit) result.reason += " (ulimit -v allows a process " + describe_size(*limit) + ")";
}

}  // namespace

unsigned job_count(const Settings& settings) {
  constexpr unsigned kMaxDefaultJobs = 8;
  constexpr std::size_t kCasesPerDefaultJob = 200;  // a worker costs as much to start as this many small cases take
  if (settings.jobs) return *settings.jobs;
  const auto worth_it =
      static_cast<unsigned>(std::min<std::uint64_t>(settings.sweep / kCasesPerDefaultJob, kMaxDefaultJobs));
  return std::max(std::min(usable_cores() / static_cast<unsigned>(settings.threads), worth_it), 1U);
}

void Scheduler::run(std::vector<Case> cases, const Progress& progress, const Sink& sink) {
  const std::size_t total = std::max<std::size_t>(cases.size(), settings_.sweep);
  const bool shrinks = settings_.sweep != 0 || settings_.shrink;
  Outcomes outcomes;
  std::size_t delivered = 0;
  const auto finished = [&](std::size_t done) {
    while (!shrinks && delivered < done) sink(std::move(outcomes[delivered++]));
    progress(done, std::max(total, outcomes.size()));
  };
  auto next = cases.begin();
  run_all([&] { return next == cases.end() ? std::nullopt : std::optional(std::move(*next++)); }, outcomes, finished);
  if (!shrinks) return;

  const RunCase run_case = [this](const Case& planned) { return run_one(planned); };
  const SweepPace pace{detector_.traits().slowdown, detector_.traits().slow_to_start};
  if (settings_.sweep != 0) {
    std::size_t trimmed = cases.size();
    run_all(variations(outcomes, total - cases.size(), settings_, pace), outcomes, [&](std::size_t done) {
      while (trimmed < done) drop_request(outcomes[trimmed++]);
      finished(done);
    });
    settle_slow_cases(outcomes, run_case, settings_);
    fold_findings(outcomes);
  }
  for (; !outcomes.empty(); outcomes.pop_front()) {
    shrink(outcomes.front(), run_case, settings_, pace);
    sink(std::move(outcomes.front()));
  }
}

Result Scheduler::run_one(const Case& planned) {
  Outcomes outcomes;
  run_all([&] { return outcomes.empty() ? std::optional(planned) : std::nullopt; }, outcomes, [](std::size_t) {});
  return std::move(outcomes[0].result);
}

void Scheduler::run_all(const CaseSource& source, Outcomes& outcomes,
                        const std::function<void(std::size_t)>& finished) {
  std::vector<Lane> lanes(runner_.lanes());
  for (bool exhausted = false;;) {
    for (std::size_t number = 0; number < lanes.size(); ++number) {
      for (Lane& lane = lanes[number]; !lane.trial && !exhausted;) {
        std::optional<Case> planned = source();
        exhausted = !planned;
        if (exhausted) break;
        lane.index = outcomes.size();
        lane.trial.emplace(outcomes.emplace_back(Outcome{std::move(*planned), {}}).planned, judge_, detector_,
                           settings_);
        continue_trial(number, lane, outcomes);
      }
    }
    std::size_t complete = outcomes.size();
    for (const Lane& lane : lanes) complete = lane.trial ? std::min(complete, lane.index) : complete;
    finished(complete);
    if (complete == outcomes.size()) return;

    for (auto& [number, seen] : runner_.wait()) {
      if (lanes[number].trial->take(std::move(seen))) runner_.drop_process(number);
      continue_trial(number, lanes[number], outcomes);
    }
  }
}

void Scheduler::continue_trial(std::size_t number, Lane& lane, Outcomes& outcomes) {
  if (const Attempt* attempt = lane.trial->attempt()) return runner_.start(number, *attempt);
  auto& [planned, result] = outcomes[lane.index];
  result = lane.trial->take_result();
  lane.trial.reset();
  if (needs_torch(planned.work)) result.torch = runner_.torch_version();
  mention_address_space(result);
  const auto& expected = planned.rules.expect ? planned.rules.expect : settings_.expect;
  if (expected) apply_expectation(*expected, result);
}

}  // namespace memprobe

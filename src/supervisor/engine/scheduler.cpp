#include "supervisor/engine/scheduler.h"

#include <fmt/format.h>

#include "supervisor/process/interrupt.h"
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
      settings.searches
          ? kMaxDefaultJobs
          : static_cast<unsigned>(std::min<std::uint64_t>(settings.sweep / kCasesPerDefaultJob, kMaxDefaultJobs));
  return std::max(std::min(usable_cores() / static_cast<unsigned>(settings.threads), worth_it), 1U);
}

void Scheduler::run(std::vector<Case> cases, const Progress& progress, const Sink& sink) {
  if (settings_.searches) return run_searches(std::move(cases), progress, sink);
  for (Case& planned : cases)
    planned.rules.input_class = settings_.sweep != 0 ? std::optional(InputClass::given) : std::nullopt;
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
  result = verdict_of(*lane.trial, planned);
  lane.trial.reset();
}

Result Scheduler::verdict_of(Trial& trial, const Case& planned) {
  Result result = trial.take_result();
  if (needs_torch(planned.work)) result.torch = runner_.torch_version();
  mention_address_space(result);
  const auto& expected = planned.rules.expect ? planned.rules.expect : settings_.expect;
  if (expected) apply_expectation(*expected, result);
  return result;
}

void Scheduler::run_searches(std::vector<Case> cases, const Progress& progress, const Sink& sink) {
  std::vector<SearchLane> lanes(runner_.lanes());
  auto next = cases.begin();
  std::size_t done = 0;
  const auto report = [&](std::vector<Outcome> outcomes) {
    for (Outcome& outcome : outcomes) {
      outcome.result.cases = outcome.result.cases.value_or(0);
      sink(std::move(outcome));
    }
  };
  const auto keep_busy = [&](std::size_t number) {
    for (SearchLane& lane = lanes[number]; lane.search || next != cases.end();) {
      if (!lane.search && next->family.search) {
        lane.search = std::exchange(*next++, {}).family.search(lanes.size());
        runner_.drop_process(number);  // so that its results do not depend on which search ran there before
      }
      if (lane.search && continue_search(number, lane)) return;
      if (lane.search) {
        report(std::exchange(lane.search, nullptr)->finish());
      } else {
        report({{*next, not_run(*next, std::get<Trouble>(next->work), settings_)}});
        ++next;
      }
      progress(++done, cases.size());
    }
  };
  try {
    for (std::size_t number = 0; number < lanes.size(); ++number) keep_busy(number);
    while (done < cases.size()) {
      for (auto& [number, seen] : runner_.wait()) {
        if (lanes[number].trial->take(std::move(seen))) runner_.drop_process(number);
        keep_busy(number);
      }
      progress(done, cases.size());
    }
  } catch (const Interrupted&) {
    for (SearchLane& lane : lanes) report(lane.search ? lane.search->findings() : std::vector<Outcome>());
    const Case rest{{.name = "interrupted", .title = "the rest of the hunt", .params = {{"op", "*"}}}};
    const std::string reason =
        fmt::format("it was interrupted with {} of {} done", done, counted(cases.size(), "operator"));
    report({{rest, not_run(rest, {Obstacle::interrupted, reason}, settings_)}});
    throw;
  }
}

bool Scheduler::continue_search(std::size_t number, SearchLane& lane) {
  while (!lane.trial || lane.trial->attempt() == nullptr) {
    if (lane.trial) lane.search->take(verdict_of(*lane.trial, *lane.planned));
    lane.trial.reset();
    lane.planned = lane.search->next();
    if (!lane.planned) return false;
    lane.trial.emplace(*lane.planned, judge_, detector_, settings_);
  }
  runner_.start(number, *lane.trial->attempt());
  return true;
}

}  // namespace memprobe

#include "supervisor/engine/scheduler.h"

#include <fmt/format.h>

#include "supervisor/process/interrupt.h"
#include "supervisor/process/machine.h"
#include "supervisor/verdict/judge.h"

namespace memprobe {
namespace {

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
  if (settings_.searches) return hunt(std::move(cases), progress, sink);
  const std::shared_ptr<Search> search = sweep(std::move(cases), settings_, detector_.traits(), progress);
  std::vector<Lane> lanes(runner_.lanes());
  for (Lane& lane : lanes) lane.search = search;
  run_lanes(lanes, sink, [](std::size_t) { return false; });
}

void Scheduler::hunt(std::vector<Case> cases, const Progress& progress, const Sink& sink) {
  std::vector<Lane> lanes(runner_.lanes());
  auto next = cases.begin();
  std::size_t done = 0;
  const Sink report = [&](Outcome outcome) {
    outcome.result.cases = outcome.result.cases.value_or(0);
    sink(std::move(outcome));
  };
  const auto refill = [&](std::size_t index) {
    done += std::exchange(lanes[index].search, nullptr) ? 1 : 0;
    for (; next != cases.end() && !next->family.search; ++next, ++done)
      report({*next, not_run(*next, std::get<Trouble>(next->work), settings_)});
    progress(done, cases.size());
    if (next == cases.end()) return false;
    lanes[index].search = std::exchange(*next++, {}).family.search(lanes.size());
    runner_.drop_process(index);  // so that its results do not depend on which search ran there before
    return true;
  };
  try {
    run_lanes(lanes, report, refill);
  } catch (const Interrupted&) {
    for (Lane& lane : lanes) {
      for (Outcome& outcome : lane.search ? lane.search->findings() : std::vector<Outcome>())
        report(std::move(outcome));
    }
    const Case rest{{.name = "interrupted", .title = "the rest of the hunt", .params = {{"op", "*"}}}};
    const std::string reason =
        fmt::format("it was interrupted with {} of {} done", done, counted(cases.size(), "operator"));
    report({rest, not_run(rest, {Obstacle::interrupted, reason}, settings_)});
    throw;
  }
}

void Scheduler::run_lanes(std::vector<Lane>& lanes, const Sink& sink, const std::function<bool(std::size_t)>& refill) {
  for (;;) {
    for (std::size_t index = 0; index < lanes.size(); ++index) {
      for (Lane& lane = lanes[index]; !lane.trial;) {
        if (lane.search) {
          advance(index, lane);
          for (Outcome& outcome : lane.search->ready()) sink(std::move(outcome));
        }
        if (!lane.trial && !refill(index)) break;
      }
    }
    if (std::ranges::none_of(lanes, [](const Lane& lane) { return lane.trial.has_value(); })) return;
    for (auto& [index, seen] : runner_.wait()) {
      if (lanes[index].trial->take(std::move(seen))) runner_.drop_process(index);
      continue_trial(index, lanes[index]);
    }
  }
}

void Scheduler::advance(std::size_t index, Lane& lane) {
  while (!lane.trial && (lane.planned = lane.search->next())) {
    lane.number = started_cases_++;
    lane.trial.emplace(*lane.planned, judge_, detector_, settings_);
    continue_trial(index, lane);
  }
}

void Scheduler::continue_trial(std::size_t index, Lane& lane) {
  if (const Attempt* attempt = lane.trial->attempt()) return runner_.start(index, *attempt);
  Result result = lane.trial->take_result();
  lane.trial.reset();
  Case& planned = *lane.planned;
  if (needs_torch(planned.work)) result.torch = runner_.torch_version();
  mention_address_space(result);
  const auto& expected = planned.rules.expect ? planned.rules.expect : settings_.expect;
  if (expected) apply_expectation(*expected, result);
  lane.search->take(lane.number, {std::move(planned), std::move(result)});
}

}  // namespace memprobe

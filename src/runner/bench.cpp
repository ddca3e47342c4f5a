#include "runner/bench.h"

#include <future>
#include <set>

#include "core/numbers.h"
#include "os/files.h"
#include "probes/verdict.h"
#include "runner/interrupt.h"
#include "runner/machine.h"

namespace memprobe {

namespace {

/// A case without findings is never run again, and what it takes to run one is several times its result.
void forget_the_work(Outcome& outcome) {
  Case& planned = outcome.planned;
  if (outcome.result.findings.empty()) planned = {.probe = planned.probe, .name = planned.name, .words = planned.words};
}

/// Whatever runs into the limit sees only that an allocation or a mapping failed.
void mention_address_space(Result& result) {
  const auto limit = result.status == Status::error ? address_space_limit_bytes() : std::nullopt;
  if (limit) result.reason += " (ulimit -v allows a process " + describe_size(*limit) + ")";
}

}  // namespace

unsigned job_count(const RunOptions& options) {
  constexpr unsigned kMaxDefaultJobs = 8;
  constexpr std::size_t kCasesPerDefaultJob = 200;  // a worker costs as much to start as this many small cases take
  if (options.jobs) return *options.jobs;
  const auto worth_it =
      static_cast<unsigned>(std::min<std::uint64_t>(options.sweep / kCasesPerDefaultJob, kMaxDefaultJobs));
  return std::max(std::min(usable_cores() / static_cast<unsigned>(options.threads), worth_it), 1U);
}

Bench::Bench(std::string torch_path, Workshop& workshop, const RunOptions& options, Settings settings)
    : torch_path_(std::move(torch_path)),
      torch_(torch_path_, options.libraries, options.may_install_torch, workshop.libraries),
      workshop_(workshop),
      options_(options),
      settings_(std::move(settings)),
      executor_(torch_, workshop.workers, options, settings_) {}

Catalog Bench::catalog() {
  return [this](const std::string& name) {
    auto [entry, is_new] = descriptions_.try_emplace(name);
    try {
      if (is_new) entry->second = executor_.describe(name);
    } catch (const CannotCheck& error) {
      entry->second = error;
    }
    if (const auto* error = std::get_if<CannotCheck>(&entry->second)) throw CannotCheck(*error);
    Description description = std::get<Description>(entry->second);
    std::get<Description>(entry->second).known_names.clear();  // thousands of names, wanted for one message only
    return description;
  };
}

void Bench::run(std::vector<Case> cases, const Progress& progress, const Sink& sink) {
  const std::size_t total = std::max<std::size_t>(cases.size(), options_.sweep);
  const bool shrinks = options_.sweep != 0 || options_.shrink;
  Outcomes outcomes;
  std::size_t delivered = 0;
  const auto finished = [&](std::size_t done) {
    while (!shrinks && delivered < done) sink(std::move(outcomes[delivered++]));
    progress(done, std::max(total, outcomes.size()));
  };
  auto next = cases.begin();
  run_all([&] { return next == cases.end() ? std::nullopt : std::optional(std::move(*next++)); }, cases.size(),
          outcomes, finished);
  if (!shrinks) return;

  const RunCase run_one = [this](const Case& planned) {
    Outcome outcome{planned, {}};
    run_cases(executor_, {&outcome});
    return outcome.result;
  };
  if (options_.sweep != 0) {
    std::size_t trimmed = cases.size();
    const std::size_t count = total - cases.size();
    run_all(variations(outcomes, count, settings_), count, outcomes, [&](std::size_t done) {
      while (trimmed < done) forget_the_work(outcomes[trimmed++]);
      finished(done);
    });
    settle_slow_cases(outcomes, run_one);
    fold_findings(outcomes);
  }
  for (; !outcomes.empty(); outcomes.pop_front()) {
    shrink(outcomes.front(), run_one, settings_);
    sink(std::move(outcomes.front()));
  }
}

void Bench::run_cases(Executor& executor, const std::vector<Outcome*>& outcomes) const {
  throw_if_interrupted();
  executor.run(outcomes);
  for (Outcome* outcome : outcomes) {
    mention_address_space(outcome->result);
    const auto& expected = outcome->planned.expect ? outcome->planned.expect : settings_.expect;
    if (expected) apply_expectation(*expected, outcome->result);
  }
}

void Bench::run_all(const CaseSource& source, std::size_t count, Outcomes& outcomes,
                    const std::function<void(std::size_t)>& finished) {
  std::size_t complete = outcomes.size();
  std::set<const Outcome*> running;
  std::mutex mutex;
  const auto work = [&](Executor& executor) {
    for (std::unique_lock lock(mutex);;) {
      std::vector<Outcome*> share;
      for (std::optional<Case> planned; share.size() < executor.batch_size() && (planned = source());)
        share.push_back(&outcomes.emplace_back(Outcome{std::move(*planned), {}}));
      if (share.empty()) return;
      running.insert(share.begin(), share.end());
      lock.unlock();
      run_cases(executor, share);
      lock.lock();
      for (const Outcome* outcome : share) running.erase(outcome);
      while (complete < outcomes.size() && !running.contains(&outcomes[complete])) ++complete;
      finished(complete);
    }
  };
  std::vector<std::future<void>> helpers;
  for (std::size_t job = 1; job < std::min<std::size_t>(job_count(options_), count); ++job) {
    helpers.push_back(std::async(std::launch::async, [&] {
      WorkerPool workers(workshop_.symbolizer);
      Executor executor(torch_, workers, options_, settings_);
      work(executor);
    }));
  }
  work(executor_);
  for (auto& helper : helpers) helper.get();
}

}  // namespace memprobe

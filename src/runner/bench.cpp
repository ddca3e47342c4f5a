#include "runner/bench.h"

#include <atomic>
#include <future>

#include "probes/verdict.h"
#include "runner/interrupt.h"
#include "runner/machine.h"
#include "runner/sweep.h"

namespace memprobe {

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
  std::vector<Outcome> outcomes;
  std::size_t delivered = 0;
  const auto finished = [&](std::size_t done) {
    while (!shrinks && delivered < done) sink(std::move(outcomes[delivered++]));
    progress(done, std::max(total, outcomes.size()));
  };
  run_all(std::move(cases), outcomes, finished);
  if (!shrinks) return;

  const RunCase run_one = [this](const Case& planned) {
    Outcome outcome{planned, {}};
    run_cases(executor_, {&outcome, 1});
    return outcome.result;
  };
  if (options_.sweep != 0) {
    run_all(variations(outcomes, total - outcomes.size(), settings_), outcomes, finished);
    settle_slow_cases(outcomes, run_one);
    fold_findings(outcomes);
  }
  for (Outcome& outcome : outcomes) {
    shrink(outcome, run_one, settings_);
    sink(std::move(outcome));
  }
}

void Bench::run_cases(Executor& executor, std::span<Outcome> outcomes) const {
  throw_if_interrupted();
  executor.run(outcomes);
  for (auto& [planned, result] : outcomes) {
    if (const auto& expected = planned.expect ? planned.expect : settings_.expect) apply_expectation(*expected, result);
  }
}

void Bench::run_all(std::vector<Case> cases, std::vector<Outcome>& outcomes,
                    const std::function<void(std::size_t)>& finished) {
  std::size_t complete = outcomes.size();
  std::atomic<std::size_t> next = complete;
  for (Case& planned : cases) outcomes.push_back({std::move(planned), {}});
  std::vector<bool> done(outcomes.size());
  std::mutex mutex;
  const auto work = [&](Executor& executor) {
    const std::size_t batch = executor.batch_size();
    for (std::size_t i = next.fetch_add(batch); i < outcomes.size(); i = next.fetch_add(batch)) {
      const auto share = std::span(outcomes).subspan(i, std::min(batch, outcomes.size() - i));
      run_cases(executor, share);
      const std::scoped_lock lock(mutex);
      std::fill_n(done.begin() + static_cast<std::ptrdiff_t>(i), share.size(), true);
      while (complete < done.size() && done[complete]) ++complete;
      finished(complete);
    }
  };
  std::vector<std::future<void>> helpers;
  for (std::size_t job = 1; job < std::min<std::size_t>(job_count(options_), cases.size()); ++job) {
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

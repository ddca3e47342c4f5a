#include "runner/session.h"

#include <fmt/chrono.h>
#include <fmt/format.h>

#include <atomic>
#include <future>
#include <map>

#include "core/errors.h"
#include "os/loaded_malloc.h"
#include "probes/verdict.h"
#include "runner/devices.h"
#include "runner/executor.h"
#include "runner/interrupt.h"
#include "runner/machine.h"
#include "runner/reproduce.h"
#include "runner/sweep.h"

namespace memprobe {
namespace {

constexpr unsigned kMaxDefaultJobs = 8;
/// A second worker costs as much to start as this many small cases take.
constexpr std::size_t kCasesPerDefaultJob = 200;

unsigned job_count(const RunOptions& options) {
  if (options.jobs) return *options.jobs;
  const auto worth_it =
      static_cast<unsigned>(std::min<std::uint64_t>(options.sweep / kCasesPerDefaultJob, kMaxDefaultJobs));
  return std::max(std::min(usable_cores() / static_cast<unsigned>(options.threads), worth_it), 1U);
}

/// One LibTorch on one device, with the cases planned for it.
class Bench {
 public:
  Bench(std::string torch_path, Symbolizer& symbolizer, const RunOptions& options, Settings settings)
      : torch_path_(std::move(torch_path)),
        torch_(torch_path_, options.libraries),
        symbolizer_(symbolizer),
        options_(options),
        settings_(std::move(settings)),
        executor_(torch_, symbolizer, options, settings_) {}

  [[nodiscard]] const std::string& torch_path() const { return torch_path_; }
  [[nodiscard]] TorchInstall torch() { return torch_.found(); }
  [[nodiscard]] const Settings& settings() const { return settings_; }
  [[nodiscard]] const std::string& preloaded_malloc() const { return executor_.preloaded_malloc(); }

  /// Remembers what it is told, refusals too.
  Catalog catalog() {
    return [this](const std::string& name) {
      auto [entry, is_new] = descriptions_.try_emplace(name);
      try {
        if (is_new) entry->second = executor_.describe(name);
      } catch (const CannotCheck& error) {
        entry->second = error;
      }
      if (const auto* error = std::get_if<CannotCheck>(&entry->second)) throw *error;
      Description description = std::get<Description>(entry->second);
      std::get<Description>(entry->second).known_names.clear();  // thousands of names, wanted for one message only
      return description;
    };
  }

  std::vector<Outcome> run(std::vector<Case> cases, const Progress& progress) {
    const std::size_t total = std::max<std::size_t>(cases.size(), options_.sweep);
    std::vector<Outcome> outcomes;
    run_all(std::move(cases), outcomes, [&](std::size_t done) { progress(done, std::max(total, outcomes.size())); });
    const RunCase run_one = [this](const Case& planned) {
      Outcome outcome{planned, {}};
      run_cases(executor_, {&outcome, 1});
      return outcome.result;
    };
    if (options_.sweep != 0) {
      run_all(variations(outcomes, total - outcomes.size(), settings_), outcomes,
              [&](std::size_t done) { progress(done, std::max(total, outcomes.size())); });
      settle_slow_cases(outcomes, run_one);
      fold_findings(outcomes);
    }
    for (Outcome& outcome : outcomes) {
      if (options_.sweep != 0 || options_.shrink) shrink(outcome, run_one, settings_);
    }
    return outcomes;
  }

 private:
  void run_cases(Executor& executor, std::span<Outcome> outcomes) const {
    throw_if_interrupted();
    executor.run(outcomes);
    for (auto& [planned, result] : outcomes) {
      if (const auto& expected = planned.expect ? planned.expect : settings_.expect)
        apply_expectation(*expected, result);
    }
  }

  /// Appends the cases' outcomes in their order, however many workers share them.
  void run_all(std::vector<Case> cases, std::vector<Outcome>& outcomes,
               const std::function<void(std::size_t)>& progress) {
    std::size_t done = outcomes.size();
    std::atomic<std::size_t> next = done;
    for (Case& planned : cases) outcomes.push_back({std::move(planned), {}});
    std::mutex progress_mutex;
    const auto work = [&](Executor& executor) {
      const std::size_t batch = executor.batch_size();
      for (std::size_t i = next.fetch_add(batch); i < outcomes.size(); i = next.fetch_add(batch)) {
        const auto share = std::span(outcomes).subspan(i, std::min(batch, outcomes.size() - i));
        run_cases(executor, share);
        const std::scoped_lock lock(progress_mutex);
        progress(done += share.size());
      }
    };
    std::vector<std::future<void>> helpers;
    for (std::size_t job = 1; job < std::min<std::size_t>(job_count(options_), cases.size()); ++job) {
      helpers.push_back(std::async(std::launch::async, [&] {
        Executor executor(torch_, symbolizer_, options_, settings_);
        work(executor);
      }));
    }
    work(executor_);
    for (auto& helper : helpers) helper.get();
  }

  std::string torch_path_;
  TorchEnvironment torch_;
  Symbolizer& symbolizer_;
  const RunOptions& options_;
  const Settings settings_;
  Executor executor_;
  std::map<std::string, std::variant<Description, CannotCheck>> descriptions_;
};

class Session {
 public:
  Session(const RunOptions& options, const Progress& progress)
      : options_(options),
        progress_(progress),
        settings_{.seed = options.seed,
                  .max_memory_bytes = options.max_memory_bytes.value_or(free_memory_bytes() / 2 / job_count(options)),
                  .page_bytes = page_bytes(),
                  .timeout_seconds = options.timeout_seconds,
                  .expect = options.expect,
                  .ignore = options.ignore,
                  .tool = options.tool} {
    run_.report.version = MEMPROBE_VERSION;
    run_.report.started = fmt::format("{:%Y-%m-%dT%H:%M:%SZ}", fmt::gmtime(std::time(nullptr)));
    run_.report.platform = describe_platform();
    if (run_.report.platform.malloc != "glibc" && !run_.report.platform.preload.empty())
      inherited_malloc_ = loaded_malloc_library();
  }

  Run run(const Planner& plan) {
    const Devices devices = find_devices(options_.devices, symbolizer_);
    run_.report.platform.gpus = devices.visible;
    for (const Device& device : devices.chosen) {
      Settings settings = settings_;
      settings.gpu = device.gpu;
      if (device.obstacle.empty()) {
        run_on(device, plan, settings);
      } else {
        refuse_device(device, plan, settings);
      }
    }
    run_.report.duration_seconds = seconds_since(started_);
    return std::move(run_);
  }

 private:
  void run_on(const Device& device, const Planner& plan, const Settings& settings) {
    std::vector<std::unique_ptr<Bench>> benches;
    for (const std::string& path : or_default<std::string>(options_.torches, "")) {
      benches.push_back(std::make_unique<Bench>(path, symbolizer_, options_, settings));
    }
    std::vector<std::vector<Case>> plans = plan_each(plan, benches);
    for (std::size_t i = 0; i < benches.size(); ++i) {
      Bench& bench = *benches[i];
      for (Outcome& outcome : bench.run(std::move(plans[i]), progress_)) {
        const bool tagged = benches.size() > 1;
        outcome.result.torch_position = i;
        if (tagged && outcome.result.torch.empty()) outcome.result.torch = bench.torch().version;
        add(std::move(outcome), device.name, bench.torch_path(), tagged);
      }
      add_to_platform(bench);
      benches[i].reset();
    }
  }

  void add_to_platform(Bench& bench) {
    Platform& platform = run_.report.platform;
    if (!bench.preloaded_malloc().empty() && run_.report.results.back().probe == "align")
      platform.malloc = malloc_name(bench.preloaded_malloc());
    const TorchInstall torch = bench.torch();
    if (platform.cuda_runtime.empty()) platform.cuda_runtime = torch.cuda_version;
    if (!torch.version.empty() && std::count(platform.torches.begin(), platform.torches.end(), torch.version) == 0)
      platform.torches.push_back(torch.version);
  }

  /// A call that fits the schema of one LibTorch but not another's is an error on that one, not bad usage.
  static std::vector<std::vector<Case>> plan_each(const Planner& plan,
                                                  const std::vector<std::unique_ptr<Bench>>& benches) {
    std::vector<std::vector<Case>> plans;
    Words objections;
    for (const auto& bench : benches) {
      try {
        plans.push_back(plan(bench->catalog(), bench->settings()));
      } catch (const UsageError& error) {
        objections.emplace_back(error.what());
        if (objections.size() == benches.size()) throw UsageError(objections[0]);
        plans.push_back(plan(refusing_catalog(error.what()), bench->settings()));
      }
    }
    return plans;
  }

  static Catalog refusing_catalog(const std::string& reason) {
    return [reason](const std::string&) -> Description { throw CannotCheck(reason); };
  }

  void refuse_device(const Device& device, const Planner& plan, const Settings& settings) {
    for (Case& planned : plan(refusing_catalog(device.obstacle), settings)) {
      Result result = not_run(planned, {Status::error, device.obstacle});
      add({std::move(planned), std::move(result)}, device.name, "", false);
    }
  }

  void add(Outcome outcome, const std::string& device, const std::string& torch_path, bool tag_with_torch) {
    Result& result = outcome.result;
    result.device = device;
    result.id = case_id(outcome.planned, device);
    if (tag_with_torch) result.id += "@" + (result.torch.empty() ? "no-torch" : result.torch);
    if (const int uses = ++id_uses_[result.id]; uses > 1) result.id += fmt::format("#{}", uses);
    result.reproduce = reproduce_command(outcome, options_, torch_path, inherited_malloc_);
    if (!run_.first_failure && result.status == Status::fail && program_of(outcome.planned.work) != nullptr)
      run_.first_failure = outcome;
    run_.report.results.push_back(std::move(result));
  }

  const RunOptions& options_;
  const Progress& progress_;
  const Clock::time_point started_ = Clock::now();
  const Settings settings_;
  Symbolizer symbolizer_;
  Run run_;
  std::string inherited_malloc_;
  std::map<std::string, int> id_uses_;
};

}  // namespace

Run run_probe(const Planner& plan, const RunOptions& options, const Progress& progress) {
  return Session(options, progress).run(plan);
}

}  // namespace memprobe

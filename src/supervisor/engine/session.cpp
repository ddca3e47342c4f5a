#include "supervisor/engine/session.h"

#include <fmt/chrono.h>
#include <fmt/format.h>

#include "common/base/errors.h"
#include "common/base/loaded_malloc.h"
#include "common/base/numbers.h"
#include "supervisor/detectors/detectors.h"
#include "supervisor/engine/reproduce.h"
#include "supervisor/probes/verdict.h"
#include "supervisor/process/machine.h"

namespace memprobe {
namespace {

/// One LibTorch on one device, and the workers that run cases on it.
struct Target {
  Target(const std::string& path, SharedWorkers& shared, const RunOptions& options, std::optional<int> gpu)
      : torch_path(path),
        torch(path, options.libraries, options.may_install_torch, shared.libraries),
        detector(make_detector(options, gpu.has_value())),
        runner(torch, *detector, shared, job_count(options), options.threads, gpu) {}

  std::string torch_path;
  TorchEnvironment torch;
  std::unique_ptr<Detector> detector;
  WorkerRunner runner;
};

Settings settings_of(const RunOptions& options, const Device& device) {
  return {.seed = options.seed,
          .max_memory_bytes =
              options.max_memory_bytes ? *options.max_memory_bytes : free_memory_bytes() / 2 / job_count(options),
          .page_bytes = page_bytes(),
          .timeout_seconds = options.timeout_seconds,
          .expect = options.expect,
          .ignore = options.ignore,
          .gpu = device.gpu,
          .tool = options.tool,
          .torch_need = options.torch_need,
          .gpu_need = std::max(options.gpu_need, device.named_by_index ? Need::usual : Need::optional)};
}

std::deque<Target> targets_for(const RunOptions& options, const Settings& settings, SharedWorkers& shared) {
  std::deque<Target> targets;
  for (const std::string& path : or_default<std::string>(options.torches, ""))
    targets.emplace_back(path, shared, options, settings.gpu);
  return targets;
}

Catalog refusing_catalog(const Trouble& trouble) {
  return [trouble](const std::string&) -> Description { throw CannotCheck(trouble); };
}

/// A call that fits the schema of one LibTorch but not another's is an error on that one, not bad usage.
std::vector<std::vector<Case>> plan_each(const Planner& plan, std::deque<Target>& targets, const Settings& settings) {
  std::vector<std::vector<Case>> plans;
  Words objections;
  for (Target& target : targets) {
    try {
      plans.push_back(plan([&target](const std::string& name) { return target.runner.describe(name); }, settings));
    } catch (const UsageError& error) {
      objections.emplace_back(error.what());
      if (objections.size() == targets.size()) throw UsageError(objections[0]);
      plans.push_back(plan(refusing_catalog({Obstacle::cannot_call, error.what()}), settings));
    }
  }
  return plans;
}

}  // namespace

Session::Session(Observer observer) : observer_(std::move(observer)) {
  Report& report = run_.report;
  report.version = MEMPROBE_VERSION;
  report.started_unix_seconds = std::time(nullptr);
  report.started = fmt::format("{:%Y-%m-%dT%H:%M:%SZ}", fmt::gmtime(report.started_unix_seconds));
  report.platform = describe_platform();
  machine_malloc_ = report.platform.malloc;
  if (report.platform.malloc != "glibc" && !report.platform.preload.empty())
    inherited_malloc_ = loaded_malloc_library();
}

void Session::run(const Planner& plan, const RunOptions& options) {
  const Devices devices = find_devices(options.devices, shared_.symbolizer);
  if (!devices.visible.empty()) run_.report.platform.gpus = devices.visible;
  for (const Device& device : devices.chosen) {
    const Settings settings = settings_of(options, device);
    if (!device.obstacle) {
      run_on(device, plan, options, settings);
      continue;
    }
    for (Case& planned : plan(refusing_catalog(*device.obstacle), settings)) {
      Result result = not_run(planned, *device.obstacle, settings);
      add({std::move(planned), std::move(result)}, device.name, options, "");
    }
  }
}

void Session::check_calls(const Planner& plan, const RunOptions& options) {
  const Settings settings = settings_of(options, {});
  auto targets = targets_for(options, settings, shared_);
  plan_each(plan, targets, settings);
}

void Session::run_on(const Device& device, const Planner& plan, const RunOptions& options, const Settings& settings) {
  auto targets = targets_for(options, settings, shared_);
  std::vector<std::vector<Case>> plans = plan_each(plan, targets, settings);
  for (std::size_t i = 0; i < targets.size(); ++i) {
    Target& target = targets[i];
    Scheduler(target.runner, *target.detector, options, settings)
        .run(std::move(plans[i]), observer_.progress, [&](Outcome outcome) {
          const TorchInstall torch = target.torch.found();
          add_to_platform(torch);
          outcome.result.torch_position = i;
          if (targets.size() > 1) outcome.result.torch = torch.version;
          add(std::move(outcome), device.name, options, target.torch_path);
        });
    target.runner.finish();
  }
}

void Session::add_to_platform(const TorchInstall& torch) {
  Platform& platform = run_.report.platform;
  if (platform.cuda_runtime.empty()) platform.cuda_runtime = torch.cuda_version;
  if (!torch.version.empty() && std::count(platform.torches.begin(), platform.torches.end(), torch.version) == 0)
    platform.torches.push_back(torch.version);
}

void Session::add(Outcome outcome, const std::string& device, const RunOptions& options,
                  const std::string& torch_path) {
  Result& result = outcome.result;
  result.device = device;
  result.id = case_id(outcome.planned, device);
  if (options.torches.size() > 1) result.id += "@" + (result.torch.empty() ? "no-torch" : result.torch);
  result.reproduce = reproduce_command(outcome, options, torch_path, inherited_malloc_);
  result.strict = options.strict;
  if (result.probe == "align" && device == "cpu" && !result.obstacle) {
    // The platform has room for one malloc, so with several it keeps the machine's, and each result names its own.
    result.malloc = result.malloc.empty() ? machine_malloc_ : malloc_name(result.malloc);
    mallocs_.insert(result.malloc);
    run_.report.platform.malloc = mallocs_.size() == 1 ? result.malloc : machine_malloc_;
  }
  if (!run_.first_failure && result.status == Status::fail && program_of(outcome.planned.work) != nullptr)
    run_.first_failure = outcome;
  keep(std::move(result));
}

void Session::keep(Result result) {
  if (const int uses = ++id_uses_[result.id]; uses > 1) result.id += fmt::format("#{}", uses);

  run_.report.results.push_back(std::move(result));
  observer_.added(run_.report);
}

void Session::add_requirement(const std::string& name, const std::optional<Trouble>& obstacle, const Words& options) {
  Words words{"memprobe", "check", "--level", "quick", "--require", name};
  words.insert(words.end(), options.begin(), options.end());
  keep({.id = "check/cpu/require=" + name,
        .probe = "check",
        .device = "cpu",
        .title = "require " + name,
        .status = obstacle ? Status::error : Status::pass,
        .obstacle = obstacle ? std::optional(obstacle->obstacle) : std::nullopt,
        .reason = obstacle ? obstacle->reason : "",
        .params = {{"require", name}},
        .detectors = {"inventory"},
        .reproduce = shell_command(words)});
}

void Session::require_torch(const RunOptions& options) {
  std::optional<Trouble> obstacle;
  try {
    for (const std::string& path : or_default<std::string>(options.torches, "")) {
      TorchEnvironment torch(path, {}, true, shared_.libraries);
      add_to_platform(torch.install());
      WorkerHandle(torch.bare_worker_spec(), shared_.symbolizer)
          .malloc_library();  // it answers once LibTorch has loaded
    }
  } catch (const CannotCheck& error) {
    obstacle = error.trouble();
  }
  Words named;
  for (const std::string& path : options.torches) named.insert(named.end(), {"--torch", path});
  add_requirement("torch", obstacle, named);
}

void Session::require_gpus(std::size_t count) {
  const Devices devices = find_devices({"cuda"}, shared_.symbolizer);
  run_.report.platform.gpus = devices.visible;
  std::optional<Trouble> obstacle = devices.chosen.at(0).obstacle;
  if (!obstacle && devices.visible.size() < count)
    obstacle = {Obstacle::no_gpu,
                fmt::format("the driver sees {}, and {} are required", counted(devices.visible.size(), "GPU"), count)};
  add_requirement(fmt::format("cuda:{}", count), obstacle, {});
}

void Session::add_unmatched_pattern(const std::string& pattern, const std::string& reason) {
  keep({.id = "check/cpu/only=" + pattern,
        .probe = "check",
        .device = "cpu",
        .title = "only " + pattern,
        .obstacle = Obstacle::failed,
        .reason = reason,
        .params = {{"only", pattern}},
        .reproduce = "memprobe check --list"});
}

Run Session::finish() {
  run_.report.duration_seconds = seconds_since(started_);
  return std::move(run_);
}

std::size_t count_cases(const Planner& plan, const RunOptions& options) {
  std::size_t count = 0;
  for (const std::string& device : options.devices) {
    const auto index = static_cast<int>(read_integer(device.substr(device.find(':') + 1)).value_or(0));
    count += plan(refusing_catalog({}),
                  settings_of(options, {device, device == "cpu" ? std::nullopt : std::optional(index)}))
                 .size();
  }
  return count;
}

}  // namespace memprobe

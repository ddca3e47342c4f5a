#include "runner/session.h"

#include <fmt/chrono.h>
#include <fmt/format.h>

#include "core/numbers.h"
#include "os/loaded_malloc.h"
#include "probes/verdict.h"
#include "runner/machine.h"
#include "runner/reproduce.h"

namespace memprobe {
namespace {

using Benches = std::vector<std::unique_ptr<Bench>>;

HeapWatch watch_of(Sanitizer sanitizer) {
  switch (sanitizer) {
    case Sanitizer::none: return HeapWatch::none;
    case Sanitizer::valgrind: return HeapWatch::valgrind;
    case Sanitizer::asan: return HeapWatch::asan;
    default: return HeapWatch::guard;
  }
}

Settings settings_of(const RunOptions& options, std::optional<int> gpu) {
  return {.seed = options.seed,
          .max_memory_bytes =
              options.max_memory_bytes ? *options.max_memory_bytes : free_memory_bytes() / 2 / job_count(options),
          .page_bytes = page_bytes(),
          .timeout_seconds = options.timeout_seconds,
          .expect = options.expect,
          .ignore = options.ignore,
          .gpu = gpu,
          .tool = options.tool,
          .watch = gpu ? HeapWatch::none : watch_of(options.sanitizer)};
}

Benches benches_for(const RunOptions& options, const Settings& settings, Workshop& workshop) {
  Benches benches;
  for (const std::string& path : or_default<std::string>(options.torches, ""))
    benches.push_back(std::make_unique<Bench>(path, workshop, options, settings));
  return benches;
}

Catalog refusing_catalog(const std::string& reason) {
  return [reason](const std::string&) -> Description { throw CannotCheck(reason); };
}

/// A call that fits the schema of one LibTorch but not another's is an error on that one, not bad usage.
std::vector<std::vector<Case>> plan_each(const Planner& plan, const Benches& benches, const Settings& settings) {
  std::vector<std::vector<Case>> plans;
  Words objections;
  for (const auto& bench : benches) {
    try {
      plans.push_back(plan(bench->catalog(), settings));
    } catch (const UsageError& error) {
      objections.emplace_back(error.what());
      if (objections.size() == benches.size()) throw UsageError(objections[0]);
      plans.push_back(plan(refusing_catalog(error.what()), settings));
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
  if (report.platform.malloc != "glibc" && !report.platform.preload.empty())
    inherited_malloc_ = loaded_malloc_library();
}

void Session::run(const Planner& plan, const RunOptions& options) {
  const Devices devices = find_devices(options.devices, workshop_.symbolizer);
  if (!devices.visible.empty()) run_.report.platform.gpus = devices.visible;
  for (const Device& device : devices.chosen) {
    const Settings settings = settings_of(options, device.gpu);
    if (device.obstacle.empty()) {
      run_on(device, plan, options, settings);
      continue;
    }
    for (Case& planned : plan(refusing_catalog(device.obstacle), settings)) {
      Result result = not_run(planned, {Status::error, device.obstacle});
      add({std::move(planned), std::move(result)}, device.name, options, "");
    }
  }
}

void Session::check_calls(const Planner& plan, const RunOptions& options) {
  const Settings settings = settings_of(options, std::nullopt);
  plan_each(plan, benches_for(options, settings, workshop_), settings);
}

void Session::run_on(const Device& device, const Planner& plan, const RunOptions& options, const Settings& settings) {
  Benches benches = benches_for(options, settings, workshop_);
  std::vector<std::vector<Case>> plans = plan_each(plan, benches, settings);
  for (std::size_t i = 0; i < benches.size(); ++i) {
    Bench& bench = *benches[i];
    bench.run(std::move(plans[i]), observer_.progress, [&](Outcome outcome) {
      const TorchInstall torch = bench.torch();
      add_to_platform(torch);
      outcome.result.torch_position = i;
      if (benches.size() > 1) outcome.result.torch = torch.version;
      add(std::move(outcome), device.name, options, bench.torch_path());
    });
    workshop_.workers.end_children();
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
  if (!options.in_plan && result.probe == "align" && !result.malloc.empty())
    run_.report.platform.malloc = malloc_name(result.malloc);
  if (!run_.first_failure && result.status == Status::fail && program_of(outcome.planned.work) != nullptr)
    run_.first_failure = outcome;
  keep(std::move(result));
}

void Session::keep(Result result) {
  if (const int uses = ++id_uses_[result.id]; uses > 1) result.id += fmt::format("#{}", uses);
  observer_.adjust(result);
  run_.report.results.push_back(std::move(result));
  observer_.added(run_.report);
}

void Session::add_requirement(const std::string& name, const std::string& obstacle) {
  keep({.id = "check/cpu/require=" + name,
        .probe = "check",
        .device = "cpu",
        .title = "require " + name,
        .status = obstacle.empty() ? Status::pass : Status::error,
        .reason = obstacle,
        .params = {{"require", name}},
        .detectors = {"inventory"},
        .reproduce = "memprobe check --level quick --require " + name});
}

void Session::require_torch(const RunOptions& options) {
  std::string obstacle;
  try {
    for (const std::string& path : or_default<std::string>(options.torches, ""))
      add_to_platform(TorchEnvironment(path, {}, true, workshop_.libraries).install());
  } catch (const CannotCheck& error) {
    obstacle = error.what();
  }
  add_requirement("torch", obstacle);
}

void Session::require_gpus(std::size_t count) {
  const Devices devices = find_devices({"cuda"}, workshop_.symbolizer);
  run_.report.platform.gpus = devices.visible;
  std::string obstacle = devices.chosen.at(0).obstacle;
  if (obstacle.empty() && devices.visible.size() < count)
    obstacle = fmt::format("the driver sees {}, and {} are required", counted(devices.visible.size(), "GPU"), count);
  add_requirement(fmt::format("cuda:{}", count), obstacle);
}

Run Session::finish() {
  run_.report.duration_seconds = seconds_since(started_);
  return std::move(run_);
}

std::size_t count_cases(const Planner& plan, const RunOptions& options) {
  std::size_t count = 0;
  for (const std::string& device : options.devices) {
    const auto index = static_cast<int>(read_integer(device.substr(device.find(':') + 1)).value_or(0));
    count +=
        plan(refusing_catalog(""), settings_of(options, device == "cpu" ? std::nullopt : std::optional(index))).size();
  }
  return count;
}

}  // namespace memprobe

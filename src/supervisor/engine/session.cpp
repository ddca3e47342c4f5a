#include "supervisor/engine/session.h"

#include <fmt/chrono.h>
#include <fmt/format.h>

#include "common/base/errors.h"
#include "common/base/loaded_malloc.h"
#include "common/base/numbers.h"
#include "supervisor/engine/reproduce.h"
#include "supervisor/engine/test_command.h"
#include "supervisor/process/machine.h"
#include "supervisor/verdict/judge.h"

namespace memprobe {
namespace {

Result requirement(const std::string& name, const std::optional<Trouble>& obstacle, const Words& options) {
  Words words{"memprobe", "check", "--level", "quick", "--require", name};
  words.insert(words.end(), options.begin(), options.end());
  return {.id = "check/cpu/require=" + name,
          .probe = "check",
          .device = "cpu",
          .title = "require " + name,
          .status = obstacle ? Status::error : Status::pass,
          .obstacle = obstacle ? std::optional(obstacle->obstacle) : std::nullopt,
          .reason = obstacle ? obstacle->reason : "",
          .params = {{"require", name}},
          .detectors = {"inventory"},
          .reproduce = shell_command(words)};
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

Plan Session::plan(const Probe& probe, const Planner& planner, const Settings& settings) {
  return make_plan(probe, planner, settings, shared_);
}

void Session::run(Plan plan) {
  if (plan.probe->traits.runs_program) run_.report.platform.rank = launcher_rank();
  if (!plan.visible_gpus.empty()) run_.report.platform.gpus = plan.visible_gpus;
  for (DevicePlan& part : plan.devices) {
    if (part.settings.on_back_end() && !part.device.obstacle && !plan.probe->traits.runs_program)
      run_.report.platform.devices[part.device.name] = part.device.model;
    for (Case& planned : part.unrunnable) {
      Result result = not_run(planned, *part.device.obstacle, part.settings);
      add_outcome({std::move(planned), std::move(result)}, *plan.probe, part, "");
    }
    run_targets(*plan.probe, part);
  }
}

void Session::run_targets(const Probe& probe, DevicePlan& part) {
  std::size_t position = 0;
  for (Target& target : part.targets) {
    if (probe.traits.runs_program) {
      target.runner.on_news = [&](const Case& planned, const Observation& seen) {
        tell_so_far({planned, judge(planned, seen, probe.judge, part.settings)},
                    seen.second_run ? *seen.second_run : seen.program.value(), probe, part);
      };
    }
    Scheduler(target.runner, probe.judge, *target.detector, part.settings)
        .run(std::move(target.cases), observer_.progress, [&](Outcome outcome) {
          TorchInstall torch = target.torch.found();
          if (torch.version.empty()) torch.version = outcome.result.torch;  // that of the user's program
          add_to_platform(torch);
          outcome.result.torch_position = position;
          if (part.targets.size() > 1) outcome.result.torch = torch.version;
          add_outcome(std::move(outcome), probe, part, target.torch_path);
        });
    target.runner.finish();
    ++position;
  }
}

void Session::add_to_platform(const TorchInstall& torch) {
  Platform& platform = run_.report.platform;
  if (platform.cuda_runtime.empty()) platform.cuda_runtime = torch.cuda_version;
  if (!torch.version.empty() && std::count(platform.torches.begin(), platform.torches.end(), torch.version) == 0)
    platform.torches.push_back(torch.version);
}

void Session::label(Outcome& outcome, const Probe& probe, const DevicePlan& part, const std::string& torch_path) const {
  const std::string& card = outcome.planned.label.card;
  const std::string& device = card.empty() ? part.device.name : card;
  const Settings& settings = part.settings;
  Result& result = outcome.result;
  result.probe = probe.name;
  result.planted = probe.traits.plants_faults;
  result.device = device;
  result.simulated = !card.empty();
  result.id = case_id(probe.name, outcome.planned.label, device);
  if (settings.torches.size() > 1) result.id += "@" + (result.torch.empty() ? "no-torch" : result.torch);
  result.reproduce = reproduce_command(probe, outcome, settings, torch_path, inherited_malloc_);
  result.strict = settings.strict;
  const Words& command = outcome.planned.label.command;
  for (Finding& finding : result.findings) {
    if (!finding.program || finding.program->tests.empty()) continue;
    // The plugin starts memprobe itself.
    const std::size_t own_size =
        result.params.contains("pytest") ? 0 : result.reproduce.size() - shell_command(command).size();
    finding.program->test_command =
        result.reproduce.substr(0, own_size) + shell_command(command_for_test(command, *finding.program));
  }
}

void Session::tell_so_far(Outcome outcome, const ProgramReport& seen, const Probe& probe, const DevicePlan& part) {
  Result& result = outcome.result;
  if (part.settings.expect) apply_expectation(*part.settings.expect, result);
  std::erase_if(result.findings,
                [](const Finding& one) { return one.kind == FindingKind::unexpected; });  // it may yet come
  label(outcome, probe, part, "");
  add_to_platform({.version = result.torch});
  Report report = run_.report;
  report.partial = true;
  report.duration_seconds = seconds_since(started_);
  report.results.push_back(std::move(result));
  observer_.so_far(report, seen);
}

void Session::add_outcome(Outcome outcome, const Probe& probe, const DevicePlan& part, const std::string& torch_path) {
  label(outcome, probe, part, torch_path);
  Result& result = outcome.result;
  if (probe.traits.checks_malloc && result.device == "cpu" && !result.obstacle) {
    // The platform has room for one malloc, so with several it keeps the machine's, and each result names its own.
    result.malloc = result.malloc.empty() ? machine_malloc_ : malloc_name(result.malloc);
    mallocs_.insert(result.malloc);
    run_.report.platform.malloc = mallocs_.size() == 1 ? result.malloc : machine_malloc_;
  }
  observer_.amend(result);
  if (!run_.first_failure && result.status == Status::fail && program_of(outcome.planned.work) != nullptr)
    run_.first_failure = {outcome.planned.work, result};
  add(std::move(result));
}

void Session::add(Result result) {
  if (const int uses = ++id_uses_[result.id]; uses > 1) result.id += fmt::format("#{}", uses);
  if (result.heap) add_to_platform({.version = result.torch});
  run_.report.results.push_back(std::move(result));
  observer_.added(run_.report);
}

Result Session::require_torch(const Settings& settings) {
  std::optional<Trouble> obstacle;
  try {
    for (const std::string& path : or_default<std::string>(settings.torches, "")) {
      TorchEnvironment torch(path, {}, shared_.libraries, shared_.imports);
      add_to_platform(torch.install());
      WorkerHandle(torch.bare_worker_spec(), shared_.symbolizer)
          .malloc_library();  // it answers once LibTorch has loaded
    }
  } catch (const CannotCheck& error) {
    obstacle = error.trouble();
  }
  Words named;
  for (const std::string& path : settings.torches) named.insert(named.end(), {"--torch", path});
  return requirement("torch", obstacle, named);
}

Result Session::require_devices(const std::string& type, std::size_t count, Settings settings) {
  settings.devices = {type};
  settings.all_devices = false;
  const Devices devices = find_devices(settings, shared_.symbolizer);
  if (!devices.visible.empty()) run_.report.platform.gpus = devices.visible;
  const bool is_back_end = !devices.chosen.at(0).back_end.empty();
  std::optional<Trouble> obstacle = devices.chosen[0].obstacle;
  if (!obstacle && devices.chosen.size() < count)
    obstacle = {Obstacle::no_gpu, fmt::format("{} sees {}, and {} are required", is_back_end ? "PyTorch" : "the driver",
                                              counted(devices.chosen.size(), is_back_end ? "device" : "GPU"), count)};
  Words options;
  for (const std::string& module : is_back_end ? settings.imports : Words())
    options.insert(options.end(), {"--import", module});
  return requirement(fmt::format("{}:{}", type, count), obstacle, options);
}

Run Session::finish() {
  run_.report.duration_seconds = seconds_since(started_);
  return std::move(run_);
}

}  // namespace memprobe

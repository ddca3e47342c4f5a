#include "supervisor/engine/plan.h"

#include "common/base/errors.h"
#include "supervisor/detectors/table.h"
#include "supervisor/engine/scheduler.h"
#include "supervisor/probes/op/operator_names.h"
#include "supervisor/process/machine.h"

namespace memprobe {
namespace {

Settings on_device(Settings settings, const Device& device) {
  settings.gpu = device.gpu;
  settings.back_end = device.back_end;
  settings.max_memory_bytes = settings.given_max_memory_bytes ? *settings.given_max_memory_bytes
                                                              : free_memory_bytes() / 2 / job_count(settings);
  settings.page_bytes = page_bytes();
  if (device.named_by_index) settings.gpu_need = std::max(settings.gpu_need, Need::usual);
  return settings;
}

Devices chosen_devices(const Settings& settings, SharedWorkers& shared) try {
  return find_devices(settings, shared.symbolizer);
} catch (const UsageError& error) {
  throw UsageError(std::string("--device: ") + error.what());
}

Catalog refusing_catalog(const Trouble& trouble) {
  return {[trouble](const std::string&) -> Description { throw CannotCheck(trouble); },
          [trouble]() -> const std::vector<ListedOperator>& { throw CannotCheck(trouble); }};
}

void require_kept_arguments(const std::vector<Case>& cases, const Settings& settings) {
  std::vector<Schema> schemas;
  for (const Case& planned : cases) {
    const Program* program = settings.keep.empty() ? nullptr : program_of(planned.work);
    for (std::size_t i = 0; program != nullptr && i < program->calls.size(); ++i)
      schemas.push_back(program->calls[i].schema);
  }
  if (!schemas.empty()) require_arguments(settings.keep, schemas);
}

/// A call that fits the schema of one LibTorch but not another's is an error on that one, not bad usage.
void plan_each_target(const Planner& planner, DevicePlan& plan) {
  Words usage_errors;
  for (Target& target : plan.targets) {
    try {
      target.cases = planner(target.runner.catalog(), plan.settings);
      require_kept_arguments(target.cases, plan.settings);
    } catch (const UsageError& error) {
      usage_errors.emplace_back(error.what());
      if (usage_errors.size() == plan.targets.size()) throw UsageError(usage_errors[0]);
      target.cases = planner(refusing_catalog({Obstacle::cannot_call, error.what()}), plan.settings);
    }
  }
}

}  // namespace

Target::Target(const std::string& path, SharedWorkers& shared, const Settings& settings)
    : torch_path(path),
      torch(path, settings, shared.libraries, shared.imports),
      detector(make_detector(settings)),
      runner(torch, *detector, shared, job_count(settings), settings.threads, settings.gpu) {}

std::size_t Plan::case_count() const {
  std::size_t count = 0;
  for (const DevicePlan& device : devices) {
    count += device.unrunnable.size();
    for (const Target& target : device.targets) count += target.cases.size();
  }
  return count;
}

Plan make_plan(const Probe& probe, const Planner& planner, const Settings& settings, SharedWorkers& shared) {
  // A program runs once, imports its back end itself, and chooses among the devices.
  const Device first = device_named(settings.devices[0]);
  Devices found =
      probe.traits.runs_program && !first.back_end.empty() ? Devices{{first}} : chosen_devices(settings, shared);
  if (probe.traits.runs_program) {
    found.chosen.resize(1);
    found.chosen[0].name = first.name;
  }
  Plan plan{&probe, found.visible};
  for (const Device& device : found.chosen) {
    DevicePlan& part = plan.devices.emplace_back(DevicePlan{device, on_device(settings, device)});
    if (device.obstacle) {
      part.unrunnable = planner(refusing_catalog(*device.obstacle), part.settings);
      continue;
    }
    for (const std::string& path : or_default<std::string>(settings.torches, ""))
      part.targets.emplace_back(path, shared, part.settings);
    plan_each_target(planner, part);
  }
  return plan;
}

std::vector<ListedOperator> list_operators(const Words& patterns, const Settings& settings) {
  SharedWorkers shared;
  const Device first = device_named(settings.devices[0]);
  const Device device = first.back_end.empty() ? Device() : chosen_devices(settings, shared).chosen.at(0);
  if (device.obstacle) throw CannotCheck(*device.obstacle);
  const Settings own = on_device(settings, device);
  TorchEnvironment torch(settings.torches.empty() ? "" : settings.torches[0], own, shared.libraries, shared.imports);
  Detector none;
  // Only a case starts the driver, so CUDA's kernels are listed on any machine.
  const bool has_cuda = !torch.install().library("libtorch_cuda.so").empty();
  WorkerRunner runner(torch, none, shared, 1, 1, has_cuda ? own.gpu.value_or(0) : own.gpu);
  return choose_operators(patterns, runner.catalog(), own);
}

std::size_t count_cases(const Planner& planner, const Settings& settings) {
  std::size_t count = 0;
  for (const std::string& device : settings.devices)
    count += planner(refusing_catalog({}), on_device(settings, device_named(device))).size();
  return count;
}

}  // namespace memprobe

#pragma once

#include <list>
#include <memory>

#include "supervisor/engine/worker_runner.h"
#include "supervisor/libtorch/devices.h"
#include "supervisor/probes/table.h"

namespace memprobe {

/// One LibTorch on one device, and the workers that run cases on it.
struct Target {
  Target(const std::string& path, SharedWorkers& shared, const Settings& settings);

  std::string torch_path;
  TorchEnvironment torch;
  std::unique_ptr<Detector> detector;
  WorkerRunner runner;
  std::vector<Case> cases;
};

struct DevicePlan {
  Device device;
  Settings settings;
  std::list<Target> targets;     ///< none when the device has an obstacle
  std::vector<Case> unrunnable;  ///< the cases in that event
};

/// The cases of one command line, with their operator calls bound. The cases refer to its settings and workers, which
/// stay in place when it is moved.
struct Plan {
  const Probe* probe = nullptr;
  std::vector<GpuInfo> visible_gpus;
  std::list<DevicePlan> devices;

  [[nodiscard]] std::size_t case_count() const;
};

/// Plans a probe for each device and LibTorch. Throws UsageError and Interrupted.
Plan make_plan(const Probe& probe, const Planner& planner, const Settings& settings, SharedWorkers& shared);

/// What `ops` prints. Throws UsageError, CannotCheck and Interrupted.
std::vector<ListedOperator> list_operators(const Words& patterns, const Settings& settings);

/// How many cases a probe has, found without a LibTorch or a GPU. Throws a UsageError for options that make no sense.
std::size_t count_cases(const Planner& planner, const Settings& settings);

}  // namespace memprobe

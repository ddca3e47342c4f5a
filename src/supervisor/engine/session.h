#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "supervisor/engine/scheduler.h"
#include "supervisor/engine/worker_runner.h"
#include "supervisor/libtorch/devices.h"

namespace memprobe {

struct Observer {
  Progress progress = [](std::size_t, std::size_t) {};

  /// Hears of each result once it is the last of the report.
  std::function<void(const Report&)> added = [](const Report&) {};
};

struct Run {
  Report report;
  /// The first failing case that calls an operator.
  std::optional<Outcome> first_failure;
};

/// Gathers the results of one or more probes into a report. Every function may throw Interrupted.
class Session {
 public:
  explicit Session(Observer observer);

  /// Plans and runs a probe on each device and LibTorch. Throws a UsageError before any of its cases has run.
  void run(const Planner& plan, const RunOptions& options);
  /// Binds a probe's operator calls without running them. Throws a UsageError when no LibTorch takes them.
  void check_calls(const Planner& plan, const RunOptions& options);
  /// These add a result that is an `error` unless the machine has what they ask for.
  void require_torch(const RunOptions& options);
  void require_gpus(std::size_t count);
  /// Adds an `error` for an `--only` pattern that matches no case.
  void add_unmatched_pattern(const std::string& pattern, const std::string& reason);

  Run finish();

 private:
  void run_on(const Device& device, const Planner& plan, const RunOptions& options, const Settings& settings);
  void add(Outcome outcome, const std::string& device, const RunOptions& options, const std::string& torch_path);
  void add_requirement(const std::string& name, const std::optional<Trouble>& obstacle, const Words& options);
  void add_to_platform(const TorchInstall& torch);
  void keep(Result result);

  Observer observer_;
  Clock::time_point started_ = Clock::now();
  SharedWorkers shared_;
  Run run_;
  std::string inherited_malloc_;
  std::string machine_malloc_;
  std::set<std::string> mallocs_;  ///< those that `align` has checked
  std::map<std::string, int> id_uses_;
};

/// How many cases a probe has, found without a LibTorch or a GPU. Throws a UsageError for options that make no sense.
std::size_t count_cases(const Planner& plan, const RunOptions& options);

}  // namespace memprobe

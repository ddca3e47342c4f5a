#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "supervisor/engine/plan.h"
#include "supervisor/engine/scheduler.h"

namespace memprobe {

struct Observer {
  Progress progress = [](std::size_t, std::size_t) {};

  /// May change the result of a case, before anything else sees it.
  std::function<void(Result&)> amend = [](Result&) {};
  /// Hears of each result once it is the last of the report.
  std::function<void(const Report&)> added = [](const Report&) {};
  /// Hears of each new finding of a program, or of its verdict so far, in a partial report that it may change.
  std::function<void(Report&, const ProgramReport&)> so_far = [](Report&, const ProgramReport&) {};
};

struct Run {
  Report report;
  /// The first failing case that calls an operator.
  std::optional<std::pair<Work, Result>> first_failure;
};

/// Gathers the results of one or more probes into a report. Every function may throw Interrupted.
class Session {
 public:
  explicit Session(Observer observer);

  /// Throws UsageError. The plan must not outlive the session.
  Plan plan(const Probe& probe, const Planner& planner, const Settings& settings);
  void run(Plan plan);

  /// These give a result that is an `error` unless the machine has what they ask for.
  Result require_torch(const Settings& settings);
  Result require_devices(const std::string& type, std::size_t count, Settings settings);
  /// Adds a result that comes from no plan.
  void add(Result result);

  Run finish();

 private:
  void run_targets(const Probe& probe, DevicePlan& part);
  /// Gives the result its id and its command.
  void label(Outcome& outcome, const Probe& probe, const DevicePlan& part, const std::string& torch_path) const;
  void tell_so_far(Outcome outcome, const ProgramReport& seen, const Probe& probe, const DevicePlan& part);
  void add_outcome(Outcome outcome, const Probe& probe, const DevicePlan& part, const std::string& torch_path);
  void add_to_platform(const TorchInstall& torch);

  Observer observer_;
  Clock::time_point started_ = Clock::now();
  SharedWorkers shared_;
  Run run_;
  std::string inherited_malloc_;
  std::string machine_malloc_;
  std::set<std::string> mallocs_;  ///< those that `align` has checked
  std::map<std::string, int> id_uses_;
};

}  // namespace memprobe

#pragma once

#include <functional>
#include <map>
#include <variant>

#include "core/errors.h"
#include "runner/executor.h"
#include "runner/sweep.h"

namespace memprobe {

/// Hears how many of how many cases are done, from one thread at a time.
using Progress = std::function<void(std::size_t done, std::size_t total)>;

/// How many workers the options ask for.
unsigned job_count(const RunOptions& options);

/// What the probes of one run share, so that a plan's lines do not each pay for it.
struct Workshop {
  Symbolizer symbolizer;
  LibraryCache libraries;
  WorkerPool workers{symbolizer};
};

/// One LibTorch on one device, and the workers that run cases on it.
class Bench {
 public:
  using Sink = std::function<void(Outcome)>;

  Bench(std::string torch_path, Workshop& workshop, const RunOptions& options, Settings settings);

  [[nodiscard]] const std::string& torch_path() const { return torch_path_; }
  [[nodiscard]] TorchInstall torch() { return torch_.found(); }

  /// Remembers what it is told, refusals too.
  Catalog catalog();

  /// Gives `sink` the outcomes in the cases' order: each as it ends, or all at the end of a sweep.
  void run(std::vector<Case> cases, const Progress& progress, const Sink& sink);

 private:
  void run_cases(Executor& executor, const std::vector<Outcome*>& outcomes) const;
  /// Appends the outcomes of about `count` cases. `finished` hears, from one thread at a time, how many at the front
  /// are complete.
  void run_all(const CaseSource& source, std::size_t count, Outcomes& outcomes,
               const std::function<void(std::size_t)>& finished);

  std::string torch_path_;
  TorchEnvironment torch_;
  Workshop& workshop_;
  const RunOptions& options_;
  const Settings settings_;
  Executor executor_;
  std::map<std::string, std::variant<Description, CannotCheck>> descriptions_;
};

}  // namespace memprobe

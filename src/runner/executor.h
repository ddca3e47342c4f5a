#pragma once

#include <map>
#include <memory>

#include "runner/run_options.h"
#include "runner/torch_environment.h"
#include "runner/worker.h"

namespace memprobe {

/// Runs cases one after another, starting and replacing workers as they need. It belongs to the thread that uses it.
class Executor {
 public:
  Executor(TorchEnvironment& torch, Symbolizer& symbolizer, const RunOptions& options, const Settings& settings);

  /// Throws CannotCheck.
  Description describe(const std::string& operator_name);

  /// Gives the case's verdict, before `--expect`. A finding has been seen in a process that ran nothing else.
  Result run(const Case& planned);

  /// The library that served malloc for the last case with `--malloc`.
  [[nodiscard]] const std::string& preloaded_malloc() const { return preloaded_malloc_; }

 private:
  struct Slot {
    WorkerSpec spec;
    std::unique_ptr<Worker> worker;
    std::string failure;
  };

  Worker& worker_for(const WorkerSpec& spec);
  Worker& operator_worker(bool use_guard);
  Worker& allocator_worker(const Case& planned);
  Result run_once(const Case& planned, Request request, Worker& worker);
  Result run_confirmed(const Case& planned, const Request& request, bool use_guard);
  Result run_operator(const Case& planned, OperatorRequest request);
  Result dispatch(const Case& planned);

  TorchEnvironment& torch_;
  Symbolizer& symbolizer_;
  const RunOptions& options_;
  const Settings& settings_;
  std::vector<Slot> slots_;
  std::string preloaded_malloc_;
  bool placement_suspect_ = false;  ///< the last run's outcome may be due to tensors placed to the byte
};

}  // namespace memprobe

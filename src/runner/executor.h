#pragma once

#include <map>
#include <memory>

#include "runner/compute_sanitizer.h"
#include "runner/run_options.h"
#include "runner/torch_environment.h"
#include "runner/worker.h"
#include "runner/worker_pool.h"

namespace memprobe {

/// Runs cases one after another, starting and replacing workers as they need. It belongs to the thread that uses it.
class Executor {
 public:
  Executor(TorchEnvironment& torch, WorkerPool& workers, const RunOptions& options, const Settings& settings);

  /// Throws CannotCheck.
  Description describe(const std::string& operator_name);

  /// Gives each case its verdict, before `--expect`. A finding has been seen in a process that ran nothing else.
  void run(const std::vector<Outcome*>& outcomes);
  /// How many cases it pays to hand to `run` at once.
  [[nodiscard]] std::size_t batch_size() const { return sanitizes_gpu() ? 64 : 1; }

 private:
  [[nodiscard]] bool sanitizes_gpu() const { return settings_.gpu && options_.sanitizer != Sanitizer::none; }

  WorkerSpec operator_spec(HeapWatch watch);
  Worker& operator_worker(HeapWatch watch) { return workers_.get(operator_spec(watch)); }
  Worker& allocator_worker(const Case& planned);
  Result run_once(const Case& planned, Request request, Worker& worker);
  Result run_confirmed(const Case& planned, const Request& request, HeapWatch watch);
  Result run_operator(const Case& planned, OperatorRequest request);
  Result run_leak(const Case& planned, const LeakRequest& request);
  Result dispatch(const Case& planned);
  Result run_one(const Case& planned);
  void run_sanitized(const std::vector<Outcome*>& outcomes);

  TorchEnvironment& torch_;
  WorkerPool& workers_;
  const RunOptions& options_;
  const Settings& settings_;
  ComputeSanitizer sanitizer_;

  bool placement_suspect_ = false;  ///< the last run's outcome may be due to tensors placed to the byte
};

}  // namespace memprobe

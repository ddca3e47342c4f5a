#pragma once

#include <map>
#include <memory>

#include "runner/compute_sanitizer.h"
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

  /// Gives each case its verdict, before `--expect`. A finding has been seen in a process that ran nothing else.
  void run(std::span<Outcome> outcomes);
  /// How many cases it pays to hand to `run` at once.
  [[nodiscard]] std::size_t batch_size() const { return sanitizes_gpu() ? 64 : 1; }

 private:
  struct Slot {
    WorkerSpec spec;
    std::unique_ptr<Worker> worker;
    std::string failure;
  };

  Worker& worker_for(const WorkerSpec& spec);
  [[nodiscard]] bool sanitizes_gpu() const { return settings_.gpu && options_.sanitizer != Sanitizer::none; }
  [[nodiscard]] bool guards_heap() const { return !settings_.gpu && options_.sanitizer != Sanitizer::none; }
  WorkerSpec operator_spec(bool use_guard);
  Worker& operator_worker(bool use_guard) { return worker_for(operator_spec(use_guard)); }
  Worker& allocator_worker(const Case& planned);
  Result run_once(const Case& planned, Request request, Worker& worker);
  Result run_confirmed(const Case& planned, const Request& request, bool use_guard);
  Result run_operator(const Case& planned, OperatorRequest request);
  Result dispatch(const Case& planned);
  Result run_one(const Case& planned);
  void run_sanitized(const std::vector<Outcome*>& outcomes);

  TorchEnvironment& torch_;
  Symbolizer& symbolizer_;
  const RunOptions& options_;
  const Settings& settings_;
  ComputeSanitizer sanitizer_;
  std::vector<Slot> slots_;
  bool placement_suspect_ = false;  ///< the last run's outcome may be due to tensors placed to the byte
};

}  // namespace memprobe

#pragma once

#include <deque>
#include <memory>
#include <optional>

#include "common/base/numbers.h"
#include "supervisor/libtorch/torch_environment.h"
#include "supervisor/process/task.h"

namespace memprobe {

/// What others need to know of a detector.
struct DetectorTraits {
  Words checks;                               ///< what a result lists under `detectors`
  std::string summary;                        ///< its name in the last line of a text report
  double slowdown = 1;                        ///< of the default timeout
  std::uint64_t allowance_bytes = 48 * kMiB;  ///< beyond --max-memory, for stacks, tables and lazy set-up
  double memory_overhead = 0;                 ///< also beyond it, as a part of it
  bool slow_to_start = false;                 ///< a worker, and a kernel's first call, take many seconds
  bool runs_asan_code = false;
  std::size_t batch_size = 1;  ///< how many attempts it pays to start at once
  std::string leak_note;       ///< for the results of `leak`
};

/// One way to watch an operator's memory accesses: how its worker starts, what it costs, how its log is read, and which
/// further runs it needs. This base class watches nothing, which is `--sanitizer none` on the CPU.
class Detector {
 public:
  explicit Detector(DetectorTraits traits = {}) : traits_(std::move(traits)) {}
  virtual ~Detector() = default;

  [[nodiscard]] const DetectorTraits& traits() const { return traits_; }

  /// These change the spec of a plain worker: to watch calls, or to count the bytes that `leak` leaves. They throw
  /// CannotCheck.
  virtual void watch_calls(WorkerSpec& /*spec*/, TorchEnvironment& /*torch*/) {}
  virtual void count_bytes(WorkerSpec& spec, TorchEnvironment& torch);

  /// Starts the first of these operator calls, and as many more as can share its process. It removes them from `queue`.
  /// Throws CannotCheck, and then leaves the queue as it was.
  virtual std::unique_ptr<Task> start(std::deque<Attempt>& queue, WorkerSpec spec, TorchEnvironment& torch,
                                      WorkerPool& pool);

  /// A run that looks for what `first` could not show, after `done` others of its kind.
  [[nodiscard]] virtual std::optional<Attempt> follow_up(const Attempt& /*first*/, const Observation& /*seen*/,
                                                         int /*done*/) const {
    return std::nullopt;
  }
  /// Adds what that run showed to what was seen of the first.
  virtual void merge(const Attempt& /*follow_up*/, Observation&& /*more*/, Observation& /*seen*/) const {}

  /// Ends the processes that it has kept between tasks.
  virtual void finish() {}

  /// Whether it places tensors where LibTorch's allocator never would, which a correct kernel may fail on.
  [[nodiscard]] virtual bool misaligns_tensors() const { return false; }

 protected:
  /// Adds what a tool has logged about the call that the worker has just finished.
  virtual void read_log(const WorkerHandle& /*worker*/, Observation& /*seen*/) const {}

 private:
  DetectorTraits traits_;
};

/// Preloads the guard heap. It serves both the guard detector and the counting of leaks.
void add_guard_heap(WorkerSpec& spec);

}  // namespace memprobe

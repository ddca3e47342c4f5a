#pragma once

#include <list>

#include "supervisor/process/worker_handle.h"

namespace memprobe {

/// The last few workers that one job asked for, since each takes long to start.
class WorkerPool {
 public:
  explicit WorkerPool(Symbolizer& symbolizer) : symbolizer_(symbolizer) {}

  /// Starts the worker unless it lives. Throws CannotCheck, and at once for a spec that has failed for good.
  WorkerHandle& get(const WorkerSpec& spec);
  /// Ends the child of the worker that was asked for last.
  void drop_latest_child();
  /// Leaves nothing of the cases that have run.
  void drop_children();
  [[nodiscard]] Symbolizer& symbolizer() const { return symbolizer_; }

 private:
  struct Slot {
    WorkerSpec spec;
    std::optional<WorkerHandle> worker;
  };

  Symbolizer& symbolizer_;
  std::list<Slot> slots_;  ///< the latest first
};

}  // namespace memprobe

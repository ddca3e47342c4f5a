#pragma once

#include <list>

#include "runner/worker.h"

namespace memprobe {

/// The last few workers that were asked for, since each takes long to start. It belongs to the thread that uses it.
class WorkerPool {
 public:
  explicit WorkerPool(Symbolizer& symbolizer) : symbolizer_(symbolizer) {}

  /// Starts the worker unless it lives. Throws CannotCheck, and at once for a spec that has failed before.
  Worker& get(const WorkerSpec& spec);
  /// Leaves nothing of the cases that have run.
  void end_children();
  [[nodiscard]] Symbolizer& symbolizer() const { return symbolizer_; }

 private:
  struct Slot {
    WorkerSpec spec;
    std::unique_ptr<Worker> worker;
    std::string failure;
  };

  Symbolizer& symbolizer_;
  std::list<Slot> slots_;  ///< the latest first
};

}  // namespace memprobe

#pragma once

#include <set>
#include <string>

#include "in_process/worker/heaps/heap.h"
#include "memprobe/adapter.h"
#include "memprobe/evidence.h"
#include "memprobe/request.h"

namespace memprobe {

/// What the worker has set up before it forks.
struct Loaded {
  WorkerSetup setup;
  Heap heap;
  const adapter::Api* adapter = nullptr;
  std::set<std::string> instrumented_operators;
  std::vector<std::string> user_operators;  ///< those that the `--load` libraries defined

  /// The `--load` libraries, when none of them registered an operator or a kernel.
  [[nodiscard]] std::vector<std::string> idle_libraries() const;
  [[nodiscard]] std::vector<ListedOperator> list_operators() const;

  /// ASan is silent about code that was built without it, so this throws CannotCheck when all of the program is such.
  void require_watched(const Program& program) const;
};

/// Loads and binds the libraries as Python does. Throws CannotCheck.
Loaded load(const WorkerSetup& setup);

}  // namespace memprobe

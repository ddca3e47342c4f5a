#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "supervisor/process/worker_pool.h"
#include "supervisor/verdict/attempt.h"

namespace memprobe {

/// Attempts that are under way in another process. Its owner polls for `wakeup()`, and then calls `advance()`.
class Task {
 public:
  virtual ~Task() = default;

  [[nodiscard]] virtual Wakeup wakeup() const = 0;
  /// Does what it can without waiting. At the end it gives an observation for each attempt. Throws CannotCheck.
  virtual std::optional<std::vector<Observation>> advance() = 0;
};

/// Hears what has been seen of a program so far, whenever that holds a new finding or is asked for.
using News = std::function<void(const Observation&)>;

/// One attempt on one of the pool's workers. The pool must be left alone while the task lives.
class WorkerTask final : public Task {
 public:
  using Finish = std::function<void(const WorkerHandle&, Observation&)>;

  /// `finish` may add to what was seen.
  WorkerTask(const Attempt& attempt, const WorkerSpec& spec, WorkerPool& pool, Finish finish = {});

  [[nodiscard]] Wakeup wakeup() const override { return worker_.wakeup(); }
  std::optional<std::vector<Observation>> advance() override;

 private:
  WorkerHandle& worker_;
  Finish finish_;
};

}  // namespace memprobe

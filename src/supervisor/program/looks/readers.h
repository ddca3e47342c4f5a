#pragma once

#include <list>

#include "supervisor/process/forked_child.h"
#include "supervisor/process/process.h"
#include "supervisor/program/looks/look.h"

namespace memprobe {

/// Runs looks, each in a child of its own. Those at one process are made in turn.
class Readers {
 public:
  struct Order {
    pid_t pid = 0;
    const heap::MemoryImage* image = nullptr;  ///< in place of that process's memory
    /// Called when its turn has come. It may find that no look is needed by then.
    std::function<std::optional<LookRequest>()> plan;
    /// Called exactly once, if it is set: when the process may go on.
    std::function<void(const LookRelease&)> release;
    std::function<void(LookResult)> finish;
  };

  void add(Order order);

  [[nodiscard]] Wakeup wakeup() const;
  void advance();
  [[nodiscard]] bool is_idle() const { return running_.empty() && waiting_.empty(); }

 private:
  struct Running {
    Order order;
    std::unique_ptr<ForkedChild> child;
    Clock::time_point last_asked = Clock::now();
    double silent_seconds = 0;
  };

  [[nodiscard]] bool is_reading(pid_t pid) const;
  void start_those_due();
  void start(Order order);
  /// Says whether it has ended.
  static bool hear_from(Running& reader);

  std::list<Order> waiting_;
  std::list<Running> running_;
};

}  // namespace memprobe

#pragma once

#include <string>
#include <vector>

#include "supervisor/verdict/attempt.h"

namespace memprobe {

/// Where the scheduler's attempts run. It has a number of lanes, each of which holds one attempt at a time and keeps
/// its process from one attempt to the next.
class CaseRunner {
 public:
  struct Finished {
    std::size_t lane = 0;
    Observation seen;  ///< its evidence is a Trouble when the attempt could not be started
  };

  virtual ~CaseRunner() = default;

  [[nodiscard]] virtual std::size_t lanes() const = 0;
  /// The lane must be free.
  virtual void start(std::size_t lane, Attempt attempt) = 0;
  /// Waits until at least one attempt has finished. Throws Interrupted.
  virtual std::vector<Finished> wait() = 0;
  /// Ends the process that ran the lane's last attempt, which may have damaged it.
  virtual void drop_process(std::size_t lane) = 0;

  /// Of the LibTorch that the attempts run on; empty until one has needed it.
  [[nodiscard]] virtual std::string torch_version() const = 0;
};

}  // namespace memprobe

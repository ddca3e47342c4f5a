#pragma once

#include "supervisor/program/shared_state.h"
#include "supervisor/verdict/case.h"

namespace memprobe {

/// The supervisor's end of the simulated GPU, for one run.
class SimulatedJob {
 public:
  /// Throws CannotCheck.
  SimulatedJob(const ProgramRequest& request, SharedState& state, Command& command);
  SimulatedJob(const SimulatedJob&) = delete;
  ~SimulatedJob();

  /// Answers what the job asks. True once all its processes are to be ended.
  bool advance();
  /// Throws CannotCheck if it could not answer.
  void add_to(Observation& seen) const;

 private:
  void answer_with_library();

  SharedState& state_;
  std::optional<Trouble> trouble_;
};

}  // namespace memprobe

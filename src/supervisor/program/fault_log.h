#pragma once

#include <set>

#include "memprobe/program.h"
#include "supervisor/process/symbols.h"
#include "supervisor/program/looks/job_sources.h"
#include "supervisor/program/operator_names.h"
#include "supervisor/verdict/observation.h"

namespace memprobe {

/// Keeps the faults of all processes of a program, and gives names to their addresses while those still live.
class FaultLog {
 public:
  FaultLog(Symbolizer& symbolizer, JobSources& sources) : symbolizer_(symbolizer), sources_(sources) {}

  /// Says whether there now is a certain fault with a new cause.
  bool take(const ProgramFaultRecord& sent, std::string_view python_stacks, pid_t pid);

  [[nodiscard]] const std::vector<ProgramFault>& faults() const { return faults_; }

 private:
  bool settle(const ProgramFaultRecord& sent, pid_t pid);
  /// The innermost frame of the user's own native code, if the fault's stack is too short to have it.
  std::optional<Frame> find_caller(const ProgramFaultRecord& sent, const Stack& known, const MemoryMap& map);

  Symbolizer& symbolizer_;
  JobSources& sources_;
  OperatorNames operator_names_;
  std::vector<ProgramFault> faults_;
  std::set<std::string> causes_;
};

}  // namespace memprobe

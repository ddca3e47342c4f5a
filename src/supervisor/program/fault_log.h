#pragma once

#include "memprobe/program.h"
#include "supervisor/process/symbols.h"
#include "supervisor/program/operator_names.h"
#include "supervisor/verdict/observation.h"

namespace memprobe {

/// Keeps the faults of all processes of a program, and gives names to their addresses while those still live.
class FaultLog {
 public:
  explicit FaultLog(Symbolizer& symbolizer) : symbolizer_(symbolizer) {}

  void take(const ProgramFaultRecord& sent, pid_t pid);

  [[nodiscard]] const std::vector<ProgramFault>& faults() const { return faults_; }

 private:
  Symbolizer& symbolizer_;
  OperatorNames operator_names_;
  std::vector<ProgramFault> faults_;
};

}  // namespace memprobe

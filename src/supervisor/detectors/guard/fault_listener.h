#pragma once

#include <list>

#include "common/base/files.h"
#include "memprobe/program.h"
#include "supervisor/detectors/guard/operator_names.h"
#include "supervisor/process/process.h"
#include "supervisor/process/symbols.h"
#include "supervisor/verdict/observation.h"

namespace memprobe {

/// Takes fault records from all processes of a program, and gives names to their addresses while those still live.
class FaultListener {
 public:
  /// Throws CannotCheck.
  FaultListener(const std::string& socket_name, Symbolizer& symbolizer);

  [[nodiscard]] Wakeup wakeup() const;
  /// Takes in what has arrived, without waiting.
  void advance();

  [[nodiscard]] const std::vector<ProgramFault>& faults() const { return faults_; }

 private:
  struct Connection {
    UniqueFd socket;
    std::string received;
  };

  /// Says whether the connection is finished with.
  bool read_from(Connection& connection);
  void take(const ProgramFaultRecord& sent, pid_t pid);

  UniqueFd listener_;
  Symbolizer& symbolizer_;
  OperatorNames operator_names_;
  std::list<Connection> connections_;
  std::vector<ProgramFault> faults_;
};

}  // namespace memprobe

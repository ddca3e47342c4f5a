#pragma once

#include "supervisor/inspect/inspect.h"
#include "supervisor/program/looks/look.h"
#include "supervisor/verdict/holders/heap_growth.h"

namespace memprobe {

/// What the looks at one process gave.
struct InspectedProcess {
  pid_t pid = 0;
  pid_t parent = 0;  ///< 0 for the one that was asked about
  Words command;
  std::vector<TimedHeap> looks;
  LookResult failure;  ///< of the latest look that failed
  bool has_ended = false;
  std::optional<std::int64_t> own_bytes;  ///< as AnonymousPages has them
};

/// Only the program and its script or module, as the arguments may be somebody's data.
std::string program_in(const Words& command);

/// A process without Python is skipped if it `has_python_beside` it.
Result judge_inspected(const InspectedProcess& process, const InspectOptions& options, bool has_python_beside);

}  // namespace memprobe

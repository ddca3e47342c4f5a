#pragma once

#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "memprobe/evidence.h"
#include "memprobe/fault.h"
#include "memprobe/finding.h"

namespace memprobe {

/// A fault record with names for its addresses.
struct Fault {
  FaultRecord record;
  Stack stack;
  Stack allocated_at;
  Stack freed_at;
};

enum class Ending {
  finished,  ///< the evidence arrived
  stopped,   ///< the supervisor had seen enough after a fault
  died,      ///< see `wait_status`
  timed_out,
  starved,      ///< it got too little of the CPU to tell whether it hangs
  over_memory,  ///< the supervisor ended it for passing --max-memory
};

/// What one run of a case may take.
struct Limits {
  double timeout_seconds = 60;  ///< without a sign of progress
  std::uint64_t max_memory_bytes = UINT64_MAX;
  std::uint64_t allowance_bytes = 0;  ///< on top of that, for what is not the case's: stacks, tables, a tool's own
  bool stop_at_fault = true;          ///< false lets the case run on, since the fault may be one to ignore
  bool names_crashes = true;          ///< reading LibTorch's symbols takes a while
};

/// All that the supervisor saw of one case.
struct Observation {
  Ending ending = Ending::finished;
  int wait_status = 0;
  Limits limits;
  bool began = true;  ///< the process got through its own start, and began the case
  double seconds = 0;
  bool alone = true;  ///< no other case ran in its process before it
  bool on_gpu = false;
  std::string malloc_library;
  std::optional<Trouble> machine_limit;  ///< one that the process was at when it last faulted
  std::vector<std::string> detectors;    ///< those that watched an operator
  std::optional<Trouble> unproven;       ///< why their silence does not make a pass
  std::vector<Finding> device_findings;
  Evidence evidence;
  std::vector<Fault> faults;
  Squeeze failed_squeeze = Squeeze::none;             ///< the operator counts on the alignment that this takes away
  std::map<std::uint64_t, std::string> output_names;  ///< by block serial
  std::vector<Stack> leak_stacks;                     ///< one for each of the evidence's sites
  std::string output_tail;                            ///< the end of what the process printed
};

}  // namespace memprobe

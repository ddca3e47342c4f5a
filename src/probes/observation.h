#pragma once

#include <map>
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
  over_memory,  ///< the supervisor ended it for passing --max-memory
};

using Evidence = std::variant<std::monostate, Trouble, AlignEvidence, LockEvidence, BatchEvidence, OperatorEvidence,
                              LeakEvidence, GpuList, ProofRan, GpuPinEvidence>;

/// All that the supervisor saw of one case.
struct Observation {
  Ending ending = Ending::finished;
  int wait_status = 0;
  HeapWatch watch = HeapWatch::none;
  bool on_gpu = false;
  bool lacked_address_space = false;  ///< at its last fault, it was close to `ulimit -v`
  std::string sanitizer;              ///< the tool that watched the GPU, if any
  std::vector<Finding> device_findings;
  Evidence evidence;
  std::vector<Fault> faults;
  Squeeze failed_squeeze = Squeeze::none;             ///< the operator counts on the alignment that this takes away
  std::map<std::uint64_t, std::string> output_names;  ///< by block serial
  std::vector<Stack> leak_stacks;                     ///< one for each of the evidence's sites
  std::string output_tail;                            ///< the end of what the process printed
};

}  // namespace memprobe

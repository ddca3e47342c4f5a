#pragma once

// The one list of probes. A probe is a folder and a row in table.cpp, and nothing else knows it by name.

#include <functional>
#include <string>
#include <vector>

#include "supervisor/probes/subcommand.h"
#include "supervisor/verdict/judge.h"

namespace memprobe {

/// What the rest of the supervisor needs to know of a probe.
struct ProbeTraits {
  bool calls_operators = false;  ///< so `--load`, `--sanitizer`, `--threads` and `--seed` shape its cases
  bool sweeps = false;           ///< it takes `--sweep`, `--shrink` and `--repro`
  bool checks_malloc = false;    ///< each result names the malloc that served it
  bool runs_program = false;     ///< it hands the terminal to the user's command, and so cannot be in a plan
  bool plants_faults = false;    ///< its cases bring their own expectations
  bool searches = false;         ///< each case is a search, and an interrupt keeps what they have found
  bool simulates = false;        ///< it runs its program on a GPU that is not there
};

/// A probe for one command line: the subcommand's options write to what the planner reads.
struct ProbeUse {
  Subcommand command;
  Planner plan;
};

struct Probe {
  std::string name;
  std::function<ProbeUse()> use;
  EvidenceJudge judge = nullptr;
  ProbeTraits traits;
};

/// In the order of `--help`.
const std::vector<Probe>& probes();

/// "a, b and c": the probes whose trait has that value.
std::string probe_names(bool ProbeTraits::*trait, bool value = true);

}  // namespace memprobe

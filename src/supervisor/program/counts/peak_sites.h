#pragma once

// Makes the sites of a report from the parts that a process has sent.

#include "memprobe/peak.h"
#include "supervisor/program/counts/counted_process.h"
#include "supervisor/program/program_stacks.h"

namespace memprobe {

inline constexpr std::int64_t kLeastShownSiteBytes = 64 << 10;

struct SentPeak {
  const CountedProcess& process;
  const std::vector<PeakSiteRecord>& parts;
  const HoldingHistory& holdings;
  std::uint32_t pauses = 0;                          ///< that had begun by then
  std::function<Stack(std::uint32_t)> native_stack;  ///< of a site
};

/// Gives a peak that has its live bytes and its stack the roles, sites, modules and phase.
void add_sites(const SentPeak& sent, const PythonStacks& python_stacks, Peak& peak);

}  // namespace memprobe

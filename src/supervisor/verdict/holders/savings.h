#pragma once

// Finds the changes that would lower a peak, and by how much.

#include <functional>

#include "memprobe/peak.h"
#include "memprobe/peak_record.h"
#include "supervisor/verdict/holders/holders.h"

namespace memprobe {

struct HighMoment {
  std::int64_t live_bytes = 0;
  std::uint32_t pauses = 0;
  std::uint32_t python_stack = 0;
  std::vector<SiteLevel> sites;
};

struct SiteFacts {
  std::uint32_t python_stack = 0;
  GraphFate graph_fate = GraphFate::unknown;
};

struct PeakEvidence {
  HighMoment peak;
  std::vector<HighMoment> other_moments;
  std::map<std::uint32_t, SiteFacts> sites;
  std::set<std::uint32_t> stacks_that_ran;  ///< a backward pass used what was made or saved there
  std::function<Stack(std::uint32_t)> python_stack_of;
  std::map<std::uint32_t, IdleVariable> idle_variables;  ///< by their numbers
  std::int64_t floor_bytes = 0;                          ///< the peak of a process that no such change would touch
  bool ended_well = false;                               ///< so no backward pass is yet to come
};

/// The largest first. One of under 5% of the peak is left out.
std::vector<Saving> savings_in(const PeakEvidence& evidence, const HoldingHistory& history);

}  // namespace memprobe

#pragma once

// Adds up what a walk has found for single blocks, by site.

#include "supervisor/program/looks/look.h"

namespace memprobe {

struct WantedBlock : LiveBlock {
  bool is_unfinished = false;  ///< native code is known to be working on it
  bool is_young = false;
  bool is_gone = false;  ///< it was freed during the look
};

/// The bytes that an object must lead to, and that none does so far.
SiteBytes unexplained_by(const heap::HeapWalk& walk, const std::vector<WantedBlock>& blocks);

/// Adds the sites that the result has not settled yet. The walk must be finished.
void add_holdings(heap::HeapWalk& walk, const std::vector<WantedBlock>& blocks, std::int64_t least_variable_bytes,
                  LookResult& result);

}  // namespace memprobe

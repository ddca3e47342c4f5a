#pragma once

// Tells when a walk is due for a leak. It only has to guess, as the verdict is the supervisor's. It goes by the blocks
// that have lasted for an eighth of the run, since a line that leaks may also make far more that each step frees.
// The caller holds `history_mutex`.

#include "in_process/program/memory/history.h"

namespace memprobe::guard {

struct Growth {
  std::int64_t bytes;      ///< of the sites that keep growing
  std::int64_t new_bytes;  ///< of those that have doubled since their last walk
};

Growth look_at_growth();
void note_walk_for_growth();
bool is_part_of_growth(const LiveBlock& block);

/// For when the history begins anew.
void forget_growth_of_sites();

}  // namespace memprobe::guard

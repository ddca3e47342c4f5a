#pragma once

// One walk, from the counted blocks to the message that says who holds them.

#include "in_process/program/holders/message.h"
#include "in_process/program/memory/history.h"

namespace memprobe::guard {

struct WalkRequest {
  std::uint32_t number;
  bool (*is_wanted)(const LiveBlock&);  ///< called under `history_mutex`
  const void* new_block;                ///< which its maker has not returned yet; may be null
  /// The walk goes on from the variables to all objects if they leave this much unexplained, and enough of that is new
  /// since the last that did: for a peak the second number, and for growth three quarters.
  std::int64_t least_unexplained_bytes;
  std::int64_t least_new_bytes;
  bool is_for_peak;  ///< it then looks for idle variables, which runs bytecode, and may let other threads have the GIL
  Space space;       ///< of that peak
  bool has_spare_time;  ///< so that blocks of any library count as unexplained

  [[nodiscard]] bool is_enough_new(std::int64_t new_bytes, std::int64_t all_bytes) const {
    return is_for_peak ? new_bytes >= least_new_bytes : 4 * new_bytes >= 3 * all_bytes;
  }
};

struct WalkOutcome {
  bool is_complete;
  bool left_much_unexplained;
  std::int64_t nanoseconds_from_variables;
  std::int64_t nanoseconds_for_the_rest;  ///< or 0
};

/// It needs the GIL.
WalkOutcome find_holdings(const WalkRequest& request, Message& message);

}  // namespace memprobe::guard

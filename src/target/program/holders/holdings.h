#pragma once

// One walk, from the counted blocks to the message that says who holds them.

#include "target/program/holders/message.h"
#include "target/program/memory/history.h"

namespace memprobe::guard {

struct WalkRequest {
  std::uint32_t number;
  bool (*is_wanted)(const CountedSite&);  ///< called under `history_mutex`
  const void* new_block;                  ///< which its maker has not returned yet; may be null
  /// The walk goes on from the variables to all objects if they leave this much unexplained, of which the second is new
  /// since the last that did.
  std::int64_t least_unexplained_bytes;
  std::int64_t least_new_bytes;
  bool finds_idle_variables;  ///< which runs bytecode, so that other threads may have the GIL meanwhile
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

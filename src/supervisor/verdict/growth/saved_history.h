#pragma once

// A history as JSON, so that the judge can be tested on runs that really happened, with their noise.

#include <string>

#include "supervisor/verdict/growth/memory_history.h"

namespace memprobe {

struct SavedHistory {
  MemoryHistory history;                       ///< without native stacks
  std::map<std::uint32_t, std::string> lines;  ///< the user's line of each site that has one
};

/// Sites that never hold more than a few samples are left out.
std::string format_history(const SavedHistory& saved);
/// Throws what nlohmann's parser does.
SavedHistory parse_history(std::string_view text);

}  // namespace memprobe

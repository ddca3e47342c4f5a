#pragma once

#include <optional>
#include <string_view>

#include "supervisor/verdict/holders/holders.h"

namespace memprobe {

/// Takes a WalkRecord and what follows it. One that was cut off gives nothing.
std::optional<Walk> read_walk(std::string_view message);

}  // namespace memprobe

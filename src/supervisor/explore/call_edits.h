#pragma once

// Variations of a user's operator calls, for sweeping and for shrinking.

#include <vector>

#include "common/base/random.h"
#include "common/base/text.h"
#include "memprobe/call.h"

namespace memprobe {

/// The calls with a few sizes, ranks, dtypes, layouts or values pushed to an edge. The operator may well refuse them.
std::vector<Call> varied_calls(const std::vector<Call>& calls, Random& random);

/// The calls, with the arguments that `kept` names as they are in `original`.
std::vector<Call> with_kept(std::vector<Call> calls, const std::vector<Call>& original, const Words& kept);

/// The calls made smaller or plainer in one way each, boldest first.
std::vector<std::vector<Call>> smaller_calls(const std::vector<Call>& calls);

}  // namespace memprobe

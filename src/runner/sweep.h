#pragma once

#include <functional>
#include <vector>

#include "runner/run_options.h"

namespace memprobe {

using RunCase = std::function<Result(const Case&)>;

/// Up to `count` distinct edge cases around the outcomes' cases; fewer when there are no more. The device's thresholds
/// come on top. Nobody asked for any one of them, so each has a tight limit on time and memory, and is a `skip` when it
/// passes that.
std::vector<Case> variations(const std::vector<Outcome>& originals, std::size_t count, const Settings& settings);

/// A variation that passed its tight timeout is usually just large. The first few get the full one, to find a real
/// hang.
void settle_slow_cases(std::vector<Outcome>& outcomes, const RunCase& run);

/// Keeps the first outcome of each cause, with a count of all that share it.
void fold_findings(std::vector<Outcome>& outcomes);

/// Replaces a failing outcome by the smallest case found that fails for the same cause.
void shrink(Outcome& outcome, const RunCase& run, const Settings& settings);

}  // namespace memprobe

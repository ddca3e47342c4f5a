#pragma once

#include <functional>
#include <vector>

#include <deque>

#include "supervisor/verdict/case.h"

namespace memprobe {

using RunCase = std::function<Result(const Case&)>;
/// Gives one case after another, and then none.
using CaseSource = std::function<std::optional<Case>()>;
/// Adding to it moves no outcome that a lane is working on.
using Outcomes = std::deque<Outcome>;

/// What the detector does to the time of a case.
struct SweepPace {
  double slowdown = 1;
  bool slow_first_call = false;  ///< so one case's time says nothing of another's
};

/// Up to `count` distinct edge cases around the outcomes' cases; fewer when there are no more. The device's thresholds
/// come on top. Nobody asked for any one of them, so each has a tight limit on time and memory, and is a `skip` when it
/// passes that.
CaseSource variations(const Outcomes& originals, std::size_t count, const Settings& settings, SweepPace pace);

/// A variation that passed its tight timeout is usually just large. The first few get the full one, to find a real
/// hang.
void settle_slow_cases(Outcomes& outcomes, const RunCase& run, const Settings& settings);

/// Keeps the first outcome of each cause, with a count of all that share it.
void fold_findings(Outcomes& outcomes);

/// Replaces a failing outcome by the smallest case found that fails for the same cause.
void shrink(Outcome& outcome, const RunCase& run, const Settings& settings, SweepPace pace);

}  // namespace memprobe

#pragma once

// Which runs it takes to tell whether a job fits, and what they tell. Reserved memory says little near the limit, since
// PyTorch's allocator gives its cache back when it must. So the margin is tried: the job runs again on less or more.

#include <span>
#include <variant>

#include "supervisor/verdict/observation.h"

namespace memprobe {

/// In percent of the card. docs/fit.md has the measurements behind them.
struct FitMargins {
  int below;
  int above;
};
FitMargins margins_for(const SimulationReport& seen);

/// A search that gets this far has found no limit.
inline constexpr std::int64_t kMostSearchedValue = std::int64_t{1} << 40U;

enum class Fit : std::uint8_t { fits, borderline, does_not_fit, depends_on_guesses, undecided };

struct FitVerdict {
  Fit fit = Fit::undecided;
  const SimulatedRun* shown = nullptr;
  const SimulatedRun* with_high_guesses = nullptr;
  const SimulatedRun* with_expandable_segments = nullptr;
  // Of a search.
  const SimulatedRun* too_large = nullptr;  ///< the next value, if it was run
  bool has_searched = false;
};

bool has_completed(const SimulatedRun& run);
bool has_run_out(const SimulatedRun& run);
/// The most in tensors on one card.
std::int64_t allocated_bytes(const SimulatedRun& run);

/// The next run to make, or the verdict, which points into `runs`.
std::variant<FitTrial, FitVerdict> decide_fit(const FitRequest& request, const SimulatedCard& card,
                                              std::span<const SimulatedRun> runs);

}  // namespace memprobe

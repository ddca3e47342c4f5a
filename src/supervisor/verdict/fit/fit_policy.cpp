#include "supervisor/verdict/fit/fit_policy.h"

#include <algorithm>
#include <cmath>

namespace memprobe {
namespace {

/// A search starts here, since batch normalisation refuses a batch of one.
constexpr std::int64_t kFirstSearchedValue = 2;
constexpr std::int64_t kMostSearchFactor = 16;

/// Ends the reasoning at the first run that has not been made.
struct MissingRun {
  FitTrial trial;
};

/// What the card would have had to hold at the refusal, had the allocator wasted nothing.
std::int64_t demand_at_refusal(const SimulatedRun& run) {
  std::int64_t most = 0;
  for (const DevicePeak& device : run.seen.device_peaks) {
    if (device.refusal)
      most = std::max(most, device.refusal->moment.live_bytes + static_cast<std::int64_t>(device.refusal->bytes));
  }
  return most;
}

/// Whether the run says anything about the card's size.
bool has_outcome(const SimulatedRun& run) { return has_completed(run) || has_run_out(run); }

/// A larger value can spare the job its work, as a batch does that is larger than the data set. cuDNN's workspaces can
/// make the peak fall too, but only a little.
bool did_less(const SimulatedRun& larger, const SimulatedRun& smaller) {
  return (smaller.seen.simulation.has(kHasUpdated) && !larger.seen.simulation.has(kHasUpdated)) ||
         4 * allocated_bytes(larger) < 3 * allocated_bytes(smaller);
}

class FitReasoning {
 public:
  FitReasoning(const FitRequest& request, const SimulatedCard& card, std::span<const SimulatedRun> runs)
      : request_(request), card_(card), runs_(runs) {}

  [[nodiscard]] FitVerdict verdict_on(std::int64_t value) const {
    const SimulatedRun& plain = run({value});
    FitVerdict verdict{Fit::undecided, &plain};
    if (!has_outcome(plain) || depends_on_guesses(verdict)) return verdict;
    const FitMargins margins = margins_for(plain.seen.simulation);
    const SimulatedRun* refused = &plain;
    if (has_completed(plain)) {
      refused = &with_margin(value);
      if (!has_outcome(*refused)) return {Fit::undecided, refused};
      verdict.fit = has_completed(*refused) ? Fit::fits : Fit::borderline;
    } else {
      if (!plain.seen.simulation.has(kCardWasFull)) return {Fit::does_not_fit, &plain};  // by a limit of its own
      const bool is_far_over = demand_at_refusal(plain) + card_.context_bytes > room(100 + margins.above);
      const SimulatedRun& roomy = is_far_over ? plain : run({value, 100 + margins.above});
      if (!has_outcome(roomy)) return {Fit::undecided, &roomy};
      verdict.fit = has_completed(roomy) ? Fit::borderline : Fit::does_not_fit;
      if (has_completed(roomy)) verdict.shown = &roomy;
    }
    const bool is_fragmented =
        has_run_out(*refused) && demand_at_refusal(*refused) + card_.context_bytes <= room(100 - margins.below);
    if (is_fragmented && !request_.has_expandable_segments)
      verdict.with_expandable_segments =
          &run({.value = value, .room_percent = 100 - margins.below, .tries_expandable_segments = true});
    return verdict;
  }

  [[nodiscard]] FitVerdict search() const {
    const SimulatedRun* fitting = &with_margin(kFirstSearchedValue);
    if (!has_outcome(*fitting)) return {Fit::undecided, fitting};
    if (!has_completed(*fitting)) {
      FitVerdict least = verdict_on(1);
      least.too_large = fitting;
      least.has_searched = true;
      return least;
    }
    const SimulatedRun* smaller = nullptr;
    const SimulatedRun* too_large = nullptr;
    for (std::int64_t value = 0; (value = next_value(smaller, *fitting, too_large)) > fitting->trial.value;) {
      const SimulatedRun& tried = run({value, 100 - margins_for(runs_[0].seen.simulation).below});
      if (tried.seen.simulation.unknown_call || tried.seen.signal_from_outside != 0) return {Fit::undecided, &tried};
      const bool fits = has_completed(tried) && !did_less(tried, *fitting);
      if (fits) smaller = std::exchange(fitting, &tried);
      if (!fits) too_large = &tried;
    }
    FitVerdict verdict{.fit = Fit::fits, .shown = fitting, .too_large = too_large, .has_searched = true};
    depends_on_guesses(verdict);
    return verdict;
  }

 private:
  [[nodiscard]] const SimulatedRun& run(const FitTrial& trial) const {
    const auto found = std::ranges::find(runs_, trial, &SimulatedRun::trial);
    if (found == runs_.end()) throw MissingRun{trial};
    return *found;
  }

  [[nodiscard]] std::int64_t room(int percent) const { return card_.memory_bytes / 100 * percent; }

  /// A run that stands for the job on a card that is smaller by the margin.
  [[nodiscard]] const SimulatedRun& with_margin(std::int64_t value) const {
    const SimulatedRun& plain = run({value});
    const int percent = 100 - margins_for(plain.seen.simulation).below;
    return !has_completed(plain) || plain.seen.simulation.peak_bytes <= room(percent) ? plain : run({value, percent});
  }

  bool depends_on_guesses(FitVerdict& verdict) const {
    const SimulatedRun& low = *verdict.shown;
    if (!low.seen.simulation.guessed_size) return false;
    FitTrial trial = low.trial;
    trial.guesses_high = true;
    trial.steps = low.seen.simulation.ended_job ? low.seen.simulation.steps : 0;
    const SimulatedRun& high = run(trial);
    const bool is_alike = has_completed(low)
                              ? has_completed(high) &&
                                    100 * std::abs(allocated_bytes(high) - allocated_bytes(low)) <= allocated_bytes(low)
                              : has_run_out(high);
    if (is_alike) return false;
    verdict.fit = Fit::depends_on_guesses;
    verdict.with_high_guesses = &high;
    return true;
  }

  /// It follows the line through the last two values that fit. A peak is the highest of several such lines, so that
  /// errs upwards, and a value that is too large then bounds the next.
  [[nodiscard]] std::int64_t next_value(const SimulatedRun* smaller, const SimulatedRun& fitting,
                                        const SimulatedRun* too_large) const {
    const std::int64_t low = fitting.trial.value;
    std::int64_t next = std::min(low * kMostSearchFactor, kMostSearchedValue);
    if (smaller == nullptr && too_large == nullptr) return next;
    const auto reach = [&](std::int64_t before, std::int64_t now, std::int64_t limit) {
      const double steps =
          static_cast<double>(limit - now) / static_cast<double>(std::max<std::int64_t>(now - before, 1));
      return low + static_cast<std::int64_t>(std::clamp(steps * static_cast<double>(low - smaller->trial.value), 0.0,
                                                        double{kMostSearchedValue}));
    };
    if (smaller != nullptr) {
      const std::int64_t limit = room(fitting.trial.room_percent) - card_.context_bytes;
      next = std::min(next, std::max(low + 1, reach(allocated_bytes(*smaller), allocated_bytes(fitting), limit)));
      // A batch is made on the host, and that is not simulated.
      const std::int64_t on_host = fitting.seen.peak_live.bytes();
      const std::int64_t on_host_before = smaller->seen.peak_live.bytes();
      const std::int64_t host_room = fitting.seen.peak ? fitting.seen.peak->limit_bytes / 2 : 0;
      if (host_room != 0)
        next = std::min(next, reach(on_host_before, on_host, runs_[0].seen.peak_live.bytes() + host_room));
    }
    if (too_large == nullptr) return next;
    const std::int64_t high = too_large->trial.value;
    if (next < high) return next;
    // The allocator wastes a few percent, so the answer mostly lies just below what the line promises.
    const bool is_near_line = smaller != nullptr && next - high < high / 16;
    return std::max(is_near_line ? high - std::max<std::int64_t>(high / 16, 1) : 0, (low + high) / 2);
  }

  const FitRequest& request_;
  const SimulatedCard& card_;
  std::span<const SimulatedRun> runs_;
};

}  // namespace

FitMargins margins_for(const SimulationReport& seen) {
  return seen.has(kHasConvolved) ? FitMargins{15, 5} : FitMargins{4, 3};
}

bool has_run_out(const SimulatedRun& run) {
  return run.seen.simulation.has(kWasRefused) && !run.seen.simulation.unknown_call;
}

bool has_completed(const SimulatedRun& run) {
  const ProgramReport& seen = run.seen;
  const bool has_settled = seen.simulation.steps > 1 && !seen.simulation.has(kIsRising);
  return (seen.timed_out ? has_settled : seen.wait_status == 0) && seen.signal_from_outside == 0 &&
         !seen.simulation.unknown_call && !seen.simulation.has(kWasRefused) && seen.simulation.has(kHasValues) &&
         allocated_bytes(run) != 0;
}

std::int64_t allocated_bytes(const SimulatedRun& run) {
  std::int64_t most = 0;
  for (const DevicePeak& device : run.seen.device_peaks) most = std::max(most, device.peak.live_bytes);
  return most;
}

std::variant<FitTrial, FitVerdict> decide_fit(const FitRequest& request, const SimulatedCard& card,
                                              std::span<const SimulatedRun> runs) try {
  if (!runs.empty() && runs.back().seen.signal_from_outside != 0) return FitVerdict{Fit::undecided, &runs.back()};
  const FitReasoning reasoning(request, card, runs);
  return request.searches ? reasoning.search() : reasoning.verdict_on(0);
} catch (const MissingRun& missing) {
  return missing.trial;
}

}  // namespace memprobe

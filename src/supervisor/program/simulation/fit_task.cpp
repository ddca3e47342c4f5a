#include "supervisor/program/simulation/fit_task.h"

#include <fmt/format.h>

#include "common/base/errors.h"
#include "supervisor/process/keeper.h"
#include "supervisor/verdict/fit/fit_policy.h"

namespace memprobe {
namespace {

std::string purpose_of(const FitTrial& trial, bool searches) {
  if (trial.guesses_high) return "again with other guesses for the values that it did not compute";
  if (trial.tries_expandable_segments) return "again with expandable segments";
  if (searches) return fmt::format("with {}", trial.value);
  return fmt::format("again with {}% of the memory, as it is near the limit", trial.room_percent);
}

class FitTask final : public Task {
 public:
  FitTask(ProgramRequest request, Symbolizer& symbolizer) : request_(std::move(request)), symbolizer_(symbolizer) {
    if (keeper()->state->signal_from_outside != 0)
      throw CannotCheck(Obstacle::interrupted, "memprobe was interrupted before it came to this card");
    start_next();
  }

  [[nodiscard]] Wakeup wakeup() const override { return run_->wakeup(); }

  std::optional<std::vector<Observation>> advance() override {
    auto seen = run_->advance();
    if (!seen) return std::nullopt;
    runs_.push_back({trial_, std::move(seen->front().program.value()), seen->front().process.output_tail});
    run_.reset();
    if (start_next()) return std::nullopt;
    return std::vector{Observation{.simulated_runs = std::move(runs_)}};
  }

 private:
  /// Only the first run shows its output, and gets the input.
  bool start_next() {
    const FitRequest& fit = request_.fit.value();
    const auto decision = decide_fit(fit, request_.options.simulation.card, runs_);
    if (!std::holds_alternative<FitTrial>(decision)) return false;
    ProgramRequest next = request_;
    next.trial = trial_ = std::get<FitTrial>(decision);
    next.is_quiet = !runs_.empty();
    next.has_stdin = runs_.empty();
    SimulationOptions& simulation = next.options.simulation;
    simulation.room_bytes = simulation.card.memory_bytes / 100 * trial_.room_percent;
    simulation.guesses_high = trial_.guesses_high;
    simulation.repeats_settled_run = trial_.steps != 0 && simulation.steps == 0;
    if (trial_.steps != 0) simulation.steps = trial_.steps;
    for (std::string& word : next.command) {
      if (is_searched_word(word)) word.replace(word.size() - 2, 2, std::to_string(trial_.value));
    }
    if (!runs_.empty() || fit.searches)
      fmt::print(stderr, "memprobe: running the job on {} {}\n", printable(fit.card), purpose_of(trial_, fit.searches));
    run_ = start_program(next, symbolizer_, [](const Observation&) {});
    return true;
  }

  ProgramRequest request_;
  Symbolizer& symbolizer_;
  std::vector<SimulatedRun> runs_;
  FitTrial trial_;
  std::unique_ptr<Task> run_;
};

}  // namespace

std::unique_ptr<Task> start_fit(const ProgramRequest& request, Symbolizer& symbolizer) {
  return std::make_unique<FitTask>(request, symbolizer);
}

}  // namespace memprobe

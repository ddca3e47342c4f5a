#pragma once

#include <functional>

#include "supervisor/engine/case_runner.h"
#include "supervisor/engine/sweep.h"
#include "supervisor/engine/trial.h"

namespace memprobe {

/// How many workers the settings ask for.
unsigned job_count(const Settings& settings);

/// Keeps a runner's lanes busy with the cases of searches.
class Scheduler {
 public:
  using Sink = std::function<void(Outcome)>;

  Scheduler(CaseRunner& runner, EvidenceJudge judge, const Detector& detector, const Settings& settings)
      : runner_(runner), judge_(judge), detector_(detector), settings_(settings) {}

  /// All lanes share one sweep over the cases. In a hunt each case is a search, which has a lane to itself; they report
  /// in the order that they end, and when the hunt is interrupted `sink` still gets the findings so far.
  void run(std::vector<Case> cases, const Progress& progress, const Sink& sink);

 private:
  struct Lane {
    std::shared_ptr<Search> search;
    std::optional<Case> planned;
    std::size_t number = 0;  ///< of that case, among all that have started
    std::optional<Trial> trial;
  };

  /// Runs until no lane has work. `refill` may give an idle lane another search, and says whether it did.
  void run_lanes(std::vector<Lane>& lanes, const Sink& sink, const std::function<bool(std::size_t)>& refill);
  /// Starts the next case of an idle lane's search, if that has one.
  void advance(std::size_t index, Lane& lane);
  /// Starts the trial's next attempt, or else gives its verdict to the search and frees the lane.
  void continue_trial(std::size_t index, Lane& lane);
  void hunt(std::vector<Case> cases, const Progress& progress, const Sink& sink);

  CaseRunner& runner_;
  EvidenceJudge judge_;
  const Detector& detector_;
  const Settings& settings_;
  std::size_t started_cases_ = 0;
};

}  // namespace memprobe

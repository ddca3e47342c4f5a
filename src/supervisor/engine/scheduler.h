#pragma once

#include <functional>

#include "supervisor/engine/case_runner.h"
#include "supervisor/engine/sweep.h"
#include "supervisor/engine/trial.h"

namespace memprobe {

/// Hears how many of how many cases are done.
using Progress = std::function<void(std::size_t done, std::size_t total)>;

/// How many workers the settings ask for.
unsigned job_count(const Settings& settings);

/// Keeps a runner's lanes busy with the cases of one probe, and then with those of its sweep.
class Scheduler {
 public:
  using Sink = std::function<void(Outcome)>;

  Scheduler(CaseRunner& runner, EvidenceJudge judge, const Detector& detector, const Settings& settings)
      : runner_(runner), judge_(judge), detector_(detector), settings_(settings) {}

  /// Gives `sink` the outcomes in the cases' order: each as it ends, or all at the end of a sweep. Searches report in
  /// the order that they end.
  void run(std::vector<Case> cases, const Progress& progress, const Sink& sink);

 private:
  struct Lane {
    std::size_t index = 0;  ///< of its case among the outcomes
    std::optional<Trial> trial;
  };

  /// A lane that runs one search after another.
  struct SearchLane {
    std::unique_ptr<Search> search;
    std::optional<Case> planned;
    std::optional<Trial> trial;
  };

  /// Gives each lane a search at a time. When it is interrupted, `sink` still gets the findings so far.
  void run_searches(std::vector<Case> cases, const Progress& progress, const Sink& sink);
  /// Starts the search's next attempt. False when it has none left.
  bool continue_search(std::size_t number, SearchLane& lane);
  Result verdict_of(Trial& trial, const Case& planned);

  /// Appends an outcome for each of the source's cases. `finished` hears how many at the front are complete.
  void run_all(const CaseSource& source, Outcomes& outcomes, const std::function<void(std::size_t)>& finished);
  Result run_one(const Case& planned);
  /// Starts the trial's next attempt, or else stores its verdict and frees the lane.
  void continue_trial(std::size_t number, Lane& lane, Outcomes& outcomes);

  CaseRunner& runner_;
  EvidenceJudge judge_;
  const Detector& detector_;
  const Settings& settings_;
};

}  // namespace memprobe

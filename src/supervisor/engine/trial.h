#pragma once

#include <optional>

#include "supervisor/detectors/detector.h"
#include "supervisor/verdict/judge.h"

namespace memprobe {

/// The attempts that it takes to give one case its verdict. This is the whole policy for running a case again:
///
/// 1. Each run is followed by those that the detector asks for, and judged together with them.
/// 2. What goes wrong after other cases may be their doing, so it is run again in a new process.
/// 3. A kernel may count on LibTorch's 64-byte alignment, which the guard heap takes away. It is excused only when its
///    failure follows the alignment, run after run.
/// 4. A case that passes its tight timeout is mostly just large, and is skipped as `too_slow`. Its search gives a few
///    such cases the full timeout, to find a real hang.
///
/// It starts nothing itself: its owner runs `attempt()`, and brings back what was seen.
class Trial {
 public:
  /// The arguments must outlive it.
  Trial(const Case& planned, EvidenceJudge judge, const Detector& detector, const Settings& settings);

  /// The next run, or null once there is a verdict.
  [[nodiscard]] const Attempt* attempt() const;
  /// Says whether the process that ran the attempt is unfit for another.
  [[nodiscard]] bool take(Observation seen);
  /// The verdict, before `--expect`.
  Result take_result() { return std::move(result_); }

 private:
  enum class Stage { first, alone, alignment, done };

  void run(Stage stage, Work work, bool fresh_process);
  void after_first(Result result);
  void after_alone(Result result);
  void test_alignment_if_suspect(Result result);
  void after_alignment(Result result);
  void run_alignment_turn();
  [[nodiscard]] bool may_be_due_to_alignment(const Result& result) const;
  void finish(Result result);

  const Case& planned_;
  EvidenceJudge judge_;
  const Detector& detector_;
  const Settings& settings_;
  Stage stage_ = Stage::first;
  unsigned turn_ = 0;  ///< within the stage
  Attempt attempt_;
  Observation seen_;  ///< of `attempt_` and its follow-ups
  std::optional<Attempt> follow_up_;
  int follow_ups_done_ = 0;
  Result result_;   ///< the one that is being confirmed, and then the verdict
  Result aligned_;  ///< of the first run on aligned tensors
};

}  // namespace memprobe

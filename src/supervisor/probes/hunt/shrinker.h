#pragma once

#include <deque>
#include <set>

#include "supervisor/probes/hunt/operator_under_test.h"

namespace memprobe {

/// The case of `op` that makes such a call.
Case case_for(const HuntCall& hunt_call, const OperatorUnderTest& tested, const Settings& settings);

/// The runs between a finding and its report: those that settle its class, and then shrink it within that class. A
/// given call is not shrunk, since a smaller one is no longer the user's.
class Shrinker {
 public:
  /// The operator and the settings must outlive it.
  Shrinker(HuntCall hunt_call, Result result, const OperatorUnderTest& tested, const Settings& settings);

  [[nodiscard]] bool knows_class() const { return stage_ != Stage::class_twin; }
  /// The next run, or none at the end. With `hurry`, it only confirms what it has.
  std::optional<Case> next(bool hurry);
  void take(Result result);

  [[nodiscard]] const HuntCall& hunt_call() const { return found_; }
  [[nodiscard]] const Result& result() const { return result_; }

 private:
  enum class Stage { class_twin, smaller, smaller_twin, confirm, done };

  void list_smaller();
  [[nodiscard]] Case twin_of(const HuntCall& hunt_call) const;

  const OperatorUnderTest& tested_;
  const Settings& settings_;
  Stage stage_;
  HuntCall found_;
  Result result_;
  std::string cause_;
  HuntCall smallest_;
  HuntCall candidate_;
  std::deque<std::vector<Call>> candidates_;
  std::set<Words> tried_;
};

}  // namespace memprobe

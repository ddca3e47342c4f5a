#pragma once

#include <deque>
#include <set>

#include "supervisor/probes/hunt/quarry.h"

namespace memprobe {

/// The case of `op` that makes a shot.
Case case_for(const Shot& shot, const Quarry& quarry, const Settings& settings);

/// The runs between a finding and its report: those that settle its class, and then shrink it within that class. A
/// given call is not shrunk, since a smaller one is no longer the user's.
class Pursuit {
 public:
  /// The quarry and the settings must outlive it.
  Pursuit(Shot shot, Result result, const Quarry& quarry, const Settings& settings);

  [[nodiscard]] bool knows_class() const { return stage_ != Stage::class_twin; }
  /// The next run, or none at the end. With `hurry`, it only confirms what it has.
  std::optional<Case> next(bool hurry);
  void take(Result result);

  [[nodiscard]] const Shot& shot() const { return found_; }
  [[nodiscard]] const Result& result() const { return result_; }

 private:
  enum class Stage { class_twin, smaller, smaller_twin, confirm, done };

  void list_smaller();
  [[nodiscard]] Case twin_of(const Shot& shot) const;

  const Quarry& quarry_;
  const Settings& settings_;
  Stage stage_;
  Shot found_;
  Result result_;
  std::string cause_;
  Shot smallest_;
  Shot candidate_;
  std::deque<std::vector<Call>> candidates_;
  std::set<Words> tried_;
};

}  // namespace memprobe

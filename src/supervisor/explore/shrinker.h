#pragma once

#include <deque>
#include <set>

#include "supervisor/verdict/case.h"

namespace memprobe {

/// Looks for the smallest case of a family that shows the same finding. It takes the first smaller one that does, goes
/// on from there, and at last runs the smallest again in full. If that fails to confirm it, the first case stands.
class Shrinker {
 public:
  /// May change a candidate, and says whether it is to be tried.
  using Admit = std::function<bool(Case&)>;

  /// A count of tries and not a time, so that a seed gives the same report on every machine.
  Shrinker(
      Outcome found, std::size_t max_tries, Admit admit = [](Case&) { return true; });

  /// The next run, or none at the end. With `hurry`, it only confirms what it has.
  std::optional<Case> next(bool hurry = false);
  void take(Result result);

  [[nodiscard]] Outcome& outcome() { return found_; }
  [[nodiscard]] bool ran_out_of_tries() const { return !candidates_.empty(); }

 private:
  enum class Stage { smaller, twin, confirm, done };

  void go_on_from(const Case& planned);

  Outcome found_;
  std::size_t max_tries_;
  Admit admit_;
  Stage stage_ = Stage::smaller;
  std::optional<Case> smallest_;
  std::deque<Case> candidates_;  ///< the first is being tried
  std::set<Words> tried_;
};

/// Its first run is taken at its word.
Case without_proof(Case planned);

}  // namespace memprobe

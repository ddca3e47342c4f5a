#pragma once

#include <deque>
#include <unordered_set>

#include "supervisor/explore/guesser.h"
#include "supervisor/probes/hunt/quarry.h"

namespace memprobe {

/// Chooses the calls for one operator: the given ones, guesses until one returns, and then equivalent forms and
/// variations of those that have returned. The same seed and answers give the same calls.
class Shots {
 public:
  /// The quarry must outlive it.
  Shots(const Quarry& quarry, const Settings& settings);

  [[nodiscard]] bool has_given_left() const { return !given_.empty(); }
  [[nodiscard]] bool has_base() const { return !bases_.empty(); }

  /// None when there is no new call to be found.
  std::optional<Shot> next();
  void learn(const Shot& shot, const Result& result);

 private:
  std::optional<Shot> next_new();
  Shot draw();
  Shot guess();
  /// For an overload with `out=`, a call of the functional one where that can be.
  [[nodiscard]] Shot like(std::vector<Call> calls) const;
  void add_base(const Shot& shot);
  [[nodiscard]] bool may_have_backward() const;
  bool is_new(const Shot& shot);

  const Quarry& quarry_;
  const Words& kept_;
  Random random_;
  Guesser guesser_;
  std::optional<Guesser> functional_guesser_;
  std::deque<Shot> given_;
  std::deque<Shot> queue_;
  std::vector<std::vector<Call>> bases_;
  std::size_t bases_found_ = 0;
  std::unordered_set<std::uint64_t> seen_;
  int refused_outs_ = 0;
  int refused_backwards_ = 0;
  bool has_backward_ = false;
  int slow_cases_ = 0;
};

/// Whether the calls hold a number so large that a correct operator may well take long.
bool has_huge_number(std::vector<Call> calls);

}  // namespace memprobe

#pragma once

#include <deque>
#include <unordered_set>

#include "supervisor/explore/guesser.h"
#include "supervisor/probes/hunt/operator_under_test.h"

namespace memprobe {

/// Chooses the calls for one operator: the given ones, guesses until one returns, and then equivalent forms and
/// variations of those that have returned. The same seed and answers give the same calls.
class CallGenerator {
 public:
  /// The operator must outlive it.
  CallGenerator(const OperatorUnderTest& tested, const Settings& settings);

  [[nodiscard]] bool has_given_left() const { return !given_.empty(); }
  [[nodiscard]] bool has_base() const { return !bases_.empty(); }

  /// None when there is no new call to be found.
  std::optional<HuntCall> next();
  void learn(const HuntCall& hunt_call, const Result& result);

 private:
  std::optional<HuntCall> next_new();
  HuntCall draw();
  HuntCall guess();
  /// For an overload with `out=`, a call of the functional one where that can be.
  [[nodiscard]] HuntCall like(std::vector<Call> calls) const;
  void add_base(const HuntCall& hunt_call);
  [[nodiscard]] bool may_have_backward() const;
  bool is_new(const HuntCall& hunt_call);

  const OperatorUnderTest& tested_;
  const Words& kept_;
  bool compares_with_cpu_;
  Random random_;
  Guesser guesser_;
  std::optional<Guesser> functional_guesser_;
  std::deque<HuntCall> given_;
  std::deque<HuntCall> queue_;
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

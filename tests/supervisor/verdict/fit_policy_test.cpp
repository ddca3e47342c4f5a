#include "supervisor/verdict/fit/fit_policy.h"

#include <gtest/gtest.h>

#include <functional>

namespace memprobe {
namespace {

constexpr SimulatedCard kCardOfTen{.memory_bytes = 10'000'000, .context_bytes = 100'000};

/// A job whose tensors take `needs` bytes, and whose allocator wastes `waste` without expandable segments.
struct PaperJob {
  std::function<std::int64_t(const FitTrial&)> needs;
  std::int64_t waste = 0;
  bool guesses = false;
  bool fails_when_run_again = false;
  std::vector<SimulatedRun> runs;

  FitVerdict decide(bool searches = false) {
    for (;;) {
      const auto decision = decide_fit({.searches = searches}, kCardOfTen, runs);
      if (const auto* verdict = std::get_if<FitVerdict>(&decision)) return *verdict;
      const auto trial = std::get<FitTrial>(decision);
      const std::int64_t total =
          needs(trial) + kCardOfTen.context_bytes + (trial.tries_expandable_segments ? 0 : waste);
      const bool is_refused = total > kCardOfTen.memory_bytes / 100 * trial.room_percent;
      ProgramReport& seen = runs.emplace_back(SimulatedRun{trial}).seen;
      seen.simulation = {.peak_bytes = total, .facts = kHasValues | (is_refused ? kWasRefused | kCardWasFull : 0U)};
      if (guesses) seen.simulation.guessed_size.emplace();
      seen.device_peaks.push_back({{.live_bytes = needs(trial)}});
      if (fails_when_run_again && runs.size() > 1) seen.simulation.unknown_call.emplace();
      if (is_refused) seen.device_peaks[0].refusal = Refusal{.bytes = static_cast<std::uint64_t>(needs(trial))};
    }
  }
};

TEST(FitPolicy, OnlyAJobNearTheLimitIsRunAgainAndLeftOpen) {
  for (const auto& [bytes, fit, runs] : {std::tuple(9'000'000, Fit::fits, 1),
                                         {9'700'000, Fit::borderline, 2},
                                         {10'000'000, Fit::borderline, 2},
                                         {11'000'000, Fit::does_not_fit, 1}}) {
    PaperJob job{[needs = bytes](const FitTrial&) { return needs; }};
    EXPECT_EQ(job.decide().fit, fit) << bytes;
    EXPECT_EQ(std::ssize(job.runs), runs) << bytes;
  }
}

TEST(FitPolicy, ASecondRunThatFailsForAnotherReasonDecidesNothing) {
  for (const std::int64_t bytes : {9'700'000, 10'000'000}) {
    PaperJob job{.needs = [=](const FitTrial&) { return bytes; }, .fails_when_run_again = true};
    const FitVerdict verdict = job.decide();
    EXPECT_EQ(verdict.fit, Fit::undecided) << bytes;
    EXPECT_EQ(verdict.shown, &job.runs.at(1)) << bytes;
  }
}

TEST(FitPolicy, ExpandableSegmentsAreTriedWhereWasteDecides) {
  PaperJob job{[](const FitTrial&) { return 8'000'000; }, 3'000'000};
  const FitVerdict verdict = job.decide();
  EXPECT_EQ(verdict.fit, Fit::does_not_fit);
  ASSERT_NE(verdict.with_expandable_segments, nullptr);
  EXPECT_TRUE(has_completed(*verdict.with_expandable_segments));
}

TEST(FitPolicy, AGuessCountsOnlyIfItMovesThePeak) {
  EXPECT_EQ((PaperJob{[](const FitTrial&) { return 1'000'000; }, 0, true}.decide().fit), Fit::fits);
  EXPECT_EQ((PaperJob{[](const FitTrial& trial) { return trial.guesses_high ? 2'000'000 : 1'000'000; }, 0, true}
                 .decide()
                 .fit),
            Fit::depends_on_guesses);
}

TEST(FitPolicy, ASearchFindsTheLargestValueInFewRuns) {
  for (const std::int64_t slope : {3, 700, 20'000, 111'111, 900'000, 3'000'000, 6'000'000}) {
    for (const std::int64_t floor : {0, 7'000'000}) {
      PaperJob job{[=](const FitTrial& trial) { return std::max(floor, 2'000'000 + slope * trial.value); }};
      const FitVerdict verdict = job.decide(true);
      EXPECT_EQ(verdict.fit, Fit::fits);
      EXPECT_EQ(verdict.shown->trial.value, 7'500'000 / slope) << slope;
      EXPECT_LE(job.runs.size(), slope < 1000 || floor != 0 ? 16U : 6U) << slope << " " << floor;
    }
  }
}

TEST(FitPolicy, AValueThatSparesTheJobItsWorkDoesNotCountAsFitting) {
  PaperJob job{[](const FitTrial& trial) { return 500'000 + (trial.value <= 100 ? 20'000 * trial.value : 0); }};
  EXPECT_EQ(job.decide(true).shown->trial.value, 100);
}

TEST(FitPolicy, ASearchEndsWhereNoValueIsTooLarge) {
  EXPECT_EQ(PaperJob{[](const FitTrial&) { return 500'000; }}.decide(true).shown->trial.value, kMostSearchedValue);
}

TEST(FitPolicy, ASearchSaysWhenNothingFits) {
  EXPECT_EQ(PaperJob{[](const FitTrial&) { return 20'000'000; }}.decide(true).fit, Fit::does_not_fit);
}

}  // namespace
}  // namespace memprobe

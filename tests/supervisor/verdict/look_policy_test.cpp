#include "supervisor/verdict/holders/look_policy.h"

#include <gtest/gtest.h>

namespace memprobe {
namespace {

Pause pause_at(std::int64_t mebibytes, PauseReason reason = PauseReason::high, std::uint32_t site = 1) {
  return {{.reason = reason, .live_bytes = mebibytes << 20}, {{site, static_cast<std::uint32_t>(mebibytes << 10)}}};
}

/// How many looks a peak gets while it climbs from 100 MiB to 10,000 in steps of 1.
int looks_at_a_climb(std::uint64_t objects) {
  PeakLooks looks{.objects = objects};
  int count = 0;
  for (std::int64_t mebibytes = 100; mebibytes <= 10'000; ++mebibytes) {
    const LookCause cause = should_look(looks, pause_at(mebibytes), 0);
    if (cause == LookCause::none) continue;
    note_look(looks, pause_at(mebibytes), cause);
    ++count;
  }
  return count;
}

TEST(LookPolicy, TheMoreObjectsThereAreTheFurtherAPeakMustRise) {
  EXPECT_EQ(looks_at_a_climb(6'000'000), 7);
  EXPECT_GT(looks_at_a_climb(1000), 100);
}

TEST(LookPolicy, ASimulatedJobIsLookedAtRarelyOnItsWayUp) {
  const PeakLooks looks{.highest_bytes = 1000 << 20};
  EXPECT_EQ(should_look(looks, pause_at(1200), 0, true), LookCause::none);
  EXPECT_EQ(should_look(looks, pause_at(1200, PauseReason::high_again), 0, true), LookCause::rise);
  EXPECT_EQ(should_look(looks, pause_at(1600), 0, true), LookCause::rise);
}

TEST(LookPolicy, OnlyOptionalLooksEndWithTheBudget) {
  constexpr std::uint64_t kSpent = 1'000'000'000;
  PeakLooks looks;
  note_look(looks, pause_at(1000), LookCause::rise);
  EXPECT_EQ(should_look(looks, pause_at(1001), 0), LookCause::none);
  EXPECT_EQ(should_look(looks, pause_at(1001, PauseReason::high, 2), 0), LookCause::new_sites);
  EXPECT_EQ(should_look(looks, pause_at(1001, PauseReason::high, 2), kSpent), LookCause::none);
  EXPECT_EQ(should_look(looks, pause_at(1001, PauseReason::high_again, 2), kSpent), LookCause::return_to_peak);
  EXPECT_EQ(should_look(looks, pause_at(2000), kSpent), LookCause::rise);
  EXPECT_EQ(should_look(looks, pause_at(10, PauseReason::refusal), kSpent), LookCause::refusal);
}

TEST(LookPolicy, ALeakIsLookedAtEarlyAndThenAtEachDoubling) {
  constexpr std::int64_t kTolerance = 2 << 20;
  EXPECT_FALSE(should_look({}, {{1, kTolerance / 8}}, kTolerance));
  EXPECT_TRUE(should_look({}, {{1, kTolerance / 2}}, kTolerance));
  EXPECT_FALSE(should_look({{1, 10 * kTolerance}}, {{1, 19 * kTolerance}}, kTolerance));
  EXPECT_TRUE(should_look({{1, 10 * kTolerance}}, {{1, 20 * kTolerance}}, kTolerance));
  EXPECT_TRUE(should_look({{1, 10 * kTolerance}}, {{1, 11 * kTolerance}, {2, kTolerance}}, kTolerance));
}

}  // namespace
}  // namespace memprobe

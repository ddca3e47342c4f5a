#include "supervisor/verdict/growth/memory_trend.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <functional>

namespace memprobe {
namespace {

constexpr std::int64_t kMebibyte = 1 << 20;
constexpr std::int64_t kTrendTolerance = 2 * kMebibyte;
constexpr std::uint32_t kOnlySite = 7;

/// Mebibytes at each of 100 spans.
using MemoryCourse = std::function<std::int64_t(std::int64_t span)>;

/// A loop that began with the run and takes a second for each span, with one site that holds all that is alive.
MemoryHistory history_of(
    const MemoryCourse& live, const MemoryCourse& unusable = [](std::int64_t) { return 0; }) {
  MemoryHistory history;
  for (std::int64_t span = 0; span < 100; ++span) {
    const std::int64_t bytes = live(span) * kMebibyte;
    history.sites[kOnlySite].latest_bytes = bytes;
    history.add({.seconds = static_cast<double>(span + 1),
                 .least_live_bytes = bytes,
                 .most_live_bytes = bytes + kMebibyte,
                 .resident_bytes = bytes + unusable(span) * kMebibyte,
                 .allocated_bytes = 100 * kMebibyte});
  }
  return history;
}

TEST(MemoryTrend, ASteadyRiseHasItsSizeItsTimeAndItsSite) {
  const MemoryTrend trend = trend_of(history_of([](std::int64_t span) { return 50 + span; }), kTrendTolerance);
  EXPECT_EQ(trend.live.value_or(Rise{}).bytes, 100 * kMebibyte);
  EXPECT_DOUBLE_EQ(trend.live.value_or(Rise{}).seconds, 100);
  EXPECT_EQ(trend.growing, (SiteBytes{{kOnlySite, 100 * kMebibyte}}));
  EXPECT_FALSE(trend.fragmented);
}

TEST(MemoryTrend, TheEndOfLoadingIsNoPartOfTheLeaksSizeWhereverItFalls) {
  for (std::int64_t loaded = 10; loaded < 40; ++loaded) {
    const auto live = [loaded](std::int64_t span) { return span + 20 * std::min(span, loaded); };
    const Rise rise = trend_of(history_of(live), kTrendTolerance).live.value_or(Rise{});
    EXPECT_NEAR(static_cast<double>(rise.bytes) / kMebibyte, static_cast<double>(100 - loaded), 7) << loaded;
  }
}

TEST(MemoryTrend, ALongJobsRecentRiseIsALeakUnlessItHasLevelledOff) {
  const auto trend_with = [](std::int64_t from, std::int64_t to) {
    MemoryHistory history = history_of([=](std::int64_t span) { return 500 + std::clamp(span, from, to) - from; });
    history.span_progress = kLeastProgress;
    return trend_of(history, kTrendTolerance);
  };
  for (std::int64_t from = 75; from <= 88; ++from) {
    EXPECT_TRUE(trend_with(from, 100).live) << from;
    EXPECT_FALSE(trend_with(from - 10, from).live) << from;
  }
}

TEST(MemoryTrend, FreeingEverythingAtTheEndHidesNoRise) {
  EXPECT_TRUE(trend_of(history_of([](std::int64_t span) { return span < 99 ? span : 0; }), kTrendTolerance).live);
}

TEST(MemoryTrend, ARiseThatLevelsOffIsACache) {
  const MemoryTrend trend =
      trend_of(history_of([](std::int64_t span) { return std::min<std::int64_t>(span, 60); }), kTrendTolerance);
  EXPECT_FALSE(trend.live || trend.unclear);
  EXPECT_EQ(total_of(trend.cached), 60 * kMebibyte);
}

TEST(MemoryTrend, OneStepIsNoRiseWhereverItFalls) {
  for (std::int64_t at = 1; at < 100; ++at)
    EXPECT_FALSE(trend_of(history_of([at](std::int64_t span) { return span < at ? 0 : 500; }), kTrendTolerance).live);
}

/// Adds a site that takes that many mebibytes at one span, and keeps them.
MemoryHistory with_step(MemoryHistory history, std::size_t at, std::int64_t mebibytes) {
  Levels& levels = history.sites[kOnlySite + 1].least_bytes;
  levels.resize(history.spans.size());
  for (std::size_t span = at; span < levels.size(); ++span)
    history.spans[span].least_live_bytes += levels[span] = mebibytes * kMebibyte;
  return history;
}

TEST(MemoryTrend, ALateStepFromAnotherSiteDoesNotProlongARiseThatHasEnded) {
  const MemoryHistory cache = history_of([](std::int64_t span) { return std::min<std::int64_t>(span, 80); });
  MemoryHistory loading = history_of([](std::int64_t span) { return std::min<std::int64_t>(span, 92); });
  loading.span_progress = 1024;
  for (std::size_t span = 0; span < loading.spans.size(); ++span) {
    loading.spans[span].allocated_bytes = kMebibyte;
    loading.spans[span].work_since = span < 92 ? 0 : static_cast<double>(92 * loading.span_progress);
  }
  for (const MemoryHistory& history : {cache, loading}) {
    for (std::size_t at = 80; at < 100; ++at) {
      for (const std::int64_t mebibytes : {0, 8, 20, 500})
        EXPECT_FALSE(trend_of(with_step(history, at, mebibytes), kTrendTolerance).live) << at << " " << mebibytes;
    }
  }
}

TEST(MemoryTrend, AStepFromAnotherSiteNeitherHidesALeakNorAddsToIt) {
  for (std::size_t at = 1; at < 100; ++at) {
    const MemoryHistory history = with_step(history_of([](std::int64_t span) { return span; }), at, 30);
    EXPECT_EQ(trend_of(history, kTrendTolerance).live.value_or(Rise{}).bytes, 100 * kMebibyte) << at;
  }
}

TEST(MemoryTrend, WhatEachEpochDropsIsNoRise) {
  for (std::int64_t epoch = 2; epoch <= 50; ++epoch) {
    const MemoryTrend trend =
        trend_of(history_of([epoch](std::int64_t span) { return span % epoch; }), kTrendTolerance);
    EXPECT_FALSE(trend.live || trend.unclear) << epoch;
    EXPECT_EQ(total_of(trend.cached), 0) << epoch;
  }
}

TEST(MemoryTrend, ARiseUnderEpochsHasItsOwnSize) {
  for (std::int64_t epoch = 2; epoch <= 34; ++epoch) {
    MemoryHistory history = history_of([](std::int64_t span) { return span; });
    Levels& gathered = history.sites[kOnlySite + 1].least_bytes;
    for (MemorySpan& span : history.spans)
      span.least_live_bytes += gathered.emplace_back(std::ssize(gathered) % epoch * 10 * kMebibyte);
    const MemoryTrend trend = trend_of(history, kTrendTolerance);
    EXPECT_EQ(trend.growing, (SiteBytes{{kOnlySite, 100 * kMebibyte}})) << epoch;
    EXPECT_EQ(trend.live.value_or(Rise{}).bytes, 100 * kMebibyte) << epoch;
  }
}

TEST(MemoryTrend, AClimbThatLastsToTheEndIsNeverCleanWhereverItBegins) {
  for (std::int64_t begin = 0; begin < 96; ++begin) {
    const MemoryTrend trend =
        trend_of(history_of([begin](std::int64_t span) { return 2 * std::max<std::int64_t>(span - begin, 0); }),
                 kTrendTolerance);
    EXPECT_TRUE((trend.live ? trend.growing : trend.climbing).contains(kOnlySite)) << begin;
  }
}

TEST(MemoryTrend, NorAreStepsThatStillComeAtTheirPace) {
  for (std::int64_t gap = 2; gap < 50; ++gap) {
    const MemoryTrend trend =
        trend_of(history_of([gap](std::int64_t span) { return span / gap * 30; }), kTrendTolerance);
    EXPECT_TRUE(trend.live || trend.unclear) << gap;
  }
}

TEST(MemoryTrend, ResidentMemoryFarBeyondLiveMemoryIsFragmentation) {
  const auto unusable = [](std::int64_t span) { return 3 * span; };
  EXPECT_TRUE(trend_of(history_of([](std::int64_t) { return 20; }, unusable), kTrendTolerance).fragmented);
  EXPECT_FALSE(trend_of(history_of([](std::int64_t) { return 2000; }, unusable), kTrendTolerance).fragmented);
}

TEST(MemoryTrend, TheGapsBetweenTheBlocksOfALargeLeakAreNoSecondCause) {
  const auto with_gaps = [](std::int64_t factor) {
    return trend_of(
        history_of([](std::int64_t span) { return span; }, [=](std::int64_t span) { return factor * span; }),
        kTrendTolerance);
  };
  EXPECT_TRUE(with_gaps(2).live && with_gaps(2).resident && !with_gaps(2).fragmented);
  EXPECT_TRUE(with_gaps(8).fragmented);
}

TEST(MemoryTrend, ARunOfFewAllocationsOrOfEverNewWorkIsTooShort) {
  MemoryHistory brief = history_of([](std::int64_t span) { return span; });
  MemoryHistory ever_new = brief;
  brief.span_progress = 1;
  for (std::size_t i = 0; i < ever_new.spans.size(); ++i)
    ever_new.spans[i].work_since = static_cast<double>(i * ever_new.span_progress);
  EXPECT_FALSE(trend_of(brief, kTrendTolerance).long_enough);
  EXPECT_FALSE(trend_of(ever_new, kTrendTolerance).long_enough);
  EXPECT_FALSE(trend_of({}, kTrendTolerance).long_enough);
}

TEST(MemoryHistory, ItsSizeIsBoundedHoweverLongTheRun) {
  MemoryHistory history;
  for (std::int64_t span = 0; span < 100'000; ++span) {
    history.sites[kOnlySite].latest_bytes = span;
    history.add({.least_live_bytes = span});
  }
  EXPECT_LT(history.spans.size(), kMaxMemorySpans);
  EXPECT_EQ(history.sites[kOnlySite].least_bytes.size(), history.spans.size());
  EXPECT_EQ(history.spans.front().least_live_bytes, 0);
}

}  // namespace
}  // namespace memprobe

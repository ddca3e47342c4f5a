// The judge on runs of tests/fixtures/programs/growth.py that really happened. Each file has its scene's name.

#include <gtest/gtest.h>

#include <algorithm>

#include "common/base/files.h"
#include "supervisor/verdict/growth/memory_trend.h"
#include "supervisor/verdict/growth/saved_history.h"

namespace memprobe {
namespace {

struct JudgedRun {
  explicit JudgedRun(const std::string& scene)
      : saved(parse_history(read_file(MEMPROBE_TEST_DATA "/histories/" + scene + ".json").value_or(""))),
        trend(trend_of(saved.history, 2 << 20)) {}

  /// The comment at the end of the line of the largest.
  [[nodiscard]] std::string mark_of(const SiteBytes& sites) const {
    if (sites.empty()) return "";
    const std::string line = saved.lines.at(std::ranges::max_element(sites, {}, &SiteBytes::value_type::second)->first);
    return line.substr(line.rfind(' ') + 1);
  }

  SavedHistory saved;
  MemoryTrend trend;
};

double in_mebibytes(std::int64_t bytes) { return static_cast<double>(bytes) / (1 << 20); }

TEST(RecordedHistories, ALeakHasItsRuleItsLineAndItsSize) {
  using enum GrowthRule;
  for (const auto& [scene, rule, mark, mebibytes] : {std::tuple("freed_at_the_end", steady_rise, "tensors", 8.0),
                                                     {"after_loading", steady_rise, "tensors", 8},
                                                     {"before_evaluating", steady_rise, "before_evaluating", 4.5},
                                                     {"each_epoch", steady_rise, "each_epoch", 10},
                                                     {"leak_under_epochs", steady_rise, "leak_under_epochs", 4.6},
                                                     {"library_vector", doubling, "library", 16}}) {
    const JudgedRun run(scene);
    const Rise rise = run.trend.live.value_or(Rise{});
    EXPECT_EQ(rise.basis.rule, rule) << scene;
    EXPECT_EQ(run.mark_of(run.trend.growing), mark) << scene;
    EXPECT_NEAR(in_mebibytes(rise.bytes), mebibytes, mebibytes / 4) << scene;
  }
}

TEST(RecordedHistories, AHealthyRunHasAtMostACache) {
  for (const auto& [scene, cached_mebibytes] : {std::pair("gathered_in_each_epoch", 0.0),
                                                {"one_time_steps", 0},
                                                {"final_evaluation", 0},
                                                {"transformer", 0},
                                                {"cache_of_random_keys", 24},
                                                {"long_loading", 158},
                                                {"loading_and_a_late_step", 158}}) {
    const MemoryTrend trend = JudgedRun(scene).trend;
    EXPECT_TRUE(trend.long_enough && !trend.unclear && !trend.fragmented) << scene;
    EXPECT_LT(in_mebibytes(trend.live.value_or(Rise{}).bytes), 0.25) << scene;
    EXPECT_NEAR(in_mebibytes(total_of(trend.cached)), cached_mebibytes, 1 + cached_mebibytes / 5) << scene;
  }
}

TEST(RecordedHistories, ARunThatEndsWhileItClimbsIsUnclearAndNamesTheLine) {
  for (const std::string scene : {"late_climb", "a_few_steps"}) {
    const JudgedRun run(scene);
    EXPECT_EQ(run.trend.unclear.value_or(GrowthBasis{}).rule, GrowthRule::late_climb) << scene;
    EXPECT_EQ(run.mark_of(run.trend.climbing), scene);
  }
}

TEST(RecordedHistories, FragmentationIsResidentMemoryBeyondLiveBytes) {
  const MemoryTrend trend = JudgedRun("fragments").trend;
  EXPECT_TRUE(trend.fragmented);
  EXPECT_EQ(trend.resident.value_or(Rise{}).basis.rule, GrowthRule::resident_beyond_live);
}

TEST(RecordedHistories, OneIsWrittenAsItWasRead) {
  const std::string text = read_file(MEMPROBE_TEST_DATA "/histories/each_epoch.json").value_or("");
  EXPECT_EQ(format_history(parse_history(text)), text);
}

}  // namespace
}  // namespace memprobe

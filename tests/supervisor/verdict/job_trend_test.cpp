#include "supervisor/verdict/growth/job_trend.h"

#include <gtest/gtest.h>

#include <functional>

namespace memprobe {
namespace {

constexpr std::int64_t kJobMebibyte = 1 << 20;

/// A reading every three seconds, from that second on.
JobReadings readings_of(const std::function<std::int64_t(std::int64_t)>& count_at, std::int64_t from = 0) {
  JobReadings readings;
  for (std::int64_t second = from; second <= 102; second += 3)
    readings.push_back({static_cast<double>(second), count_at(second) * kJobMebibyte, count_at(second)});
  return readings;
}

/// Its leader has repeated one loop for 100 seconds.
std::vector<GrowthRule> rules_for(const JobHistory& job) {
  MemoryHistory leader;
  for (int second = 1; second <= 100; ++second) leader.add({.seconds = static_cast<double>(second)});
  std::vector<GrowthRule> rules;
  for (const JobRise& one : rises_in_job(job, leader, 2 * kJobMebibyte)) rules.push_back(one.rise.basis.rule);
  return rules;
}

TEST(JobTrend, ProcessesPileUpUnlessAPoolIsFullOrReplacesThem) {
  const auto rules = [](const std::function<std::int64_t(std::int64_t)>& count_at) {
    return rules_for({.families = {{1, {readings_of(count_at), {0, 40 * kJobMebibyte, 4}}}}});
  };
  EXPECT_EQ(rules([](std::int64_t second) { return second / 6; }), std::vector{GrowthRule::piling_processes});
  EXPECT_TRUE(rules([](std::int64_t second) { return std::min<std::int64_t>(second / 2, 16); }).empty());
  EXPECT_TRUE(rules([](std::int64_t second) { return second % 24 / 3; }).empty());
  EXPECT_TRUE(rules([](std::int64_t second) { return second / 34; }).empty());
}

TEST(JobTrend, AHelperMustGrowByMuchForLongAndUntilTheEnd) {
  const auto rules = [](const JobReadings& readings) {
    return rules_for({.processes = {{7, {"helper", 0, readings}}}});
  };
  EXPECT_EQ(rules(readings_of([](std::int64_t second) { return 4 * second; })),
            std::vector{GrowthRule::growing_helper});
  EXPECT_TRUE(rules(readings_of([](std::int64_t second) { return second / 4; })).empty());
  EXPECT_TRUE(rules(readings_of([](std::int64_t second) { return 4 * std::min<std::int64_t>(second, 60); })).empty());
  EXPECT_TRUE(rules(readings_of([](std::int64_t second) { return 40 * (second - 84); }, 84)).empty());
}

TEST(JobTrend, AQueueOfBatchesThatFillsIsNoPileOfSegments) {
  JobReadings readings = readings_of([](std::int64_t second) { return 4 * second; });
  EXPECT_EQ(rules_for({.shared_memory = readings}), std::vector{GrowthRule::piling_segments});
  for (JobReading& one : readings) one.count /= 8;
  EXPECT_TRUE(rules_for({.shared_memory = readings}).empty());
}

}  // namespace
}  // namespace memprobe

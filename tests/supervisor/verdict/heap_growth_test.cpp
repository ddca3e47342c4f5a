#include "supervisor/verdict/holders/heap_growth.h"

#include <gmock/gmock.h>

#include <random>

#include "supervisor/inspect/inspect_judge.h"

namespace memprobe {
namespace {

constexpr std::int64_t kWatchedUnit = 1 << 20;  // a MiB

/// One look a second at one holder, in a process of 100 MiB.
std::vector<TimedHeap> looks_at(const std::vector<std::int64_t>& mebibytes, HeapHolder row = {}) {
  std::vector<TimedHeap> looks;
  row.holder.path = row.holder.container = "kept";
  for (const std::int64_t size : mebibytes) {
    row.amount.bytes = size * kWatchedUnit;
    row.holder.entries = static_cast<std::uint32_t>(size);
    looks.push_back({static_cast<double>(looks.size()), {{.resident_bytes = 100 * kWatchedUnit}, {row}}});
  }
  return looks;
}

std::optional<GrowthCause> cause_in(const std::vector<TimedHeap>& looks) {
  const std::vector<HolderGrowth> found = growing_holders(looks);
  return found.empty() ? std::nullopt : std::optional(found[0].cause);
}

TEST(Watch, ASteadyRiseIsALeakWithItsRateAlsoInBurstsOrThroughNoise) {
  const std::vector<HolderGrowth> found = growing_holders(looks_at({10, 12, 14, 16, 18, 20}));
  EXPECT_THAT(found.at(0).rise, testing::FieldsAre(10 * kWatchedUnit, 5));
  EXPECT_EQ(cause_in(looks_at({0, 0, 4, 4, 4, 8, 8, 8, 12, 12, 12})), GrowthCause::leak);
  EXPECT_EQ(cause_in(looks_at({12, 10, 13, 19, 17, 20, 26, 24, 27})), GrowthCause::leak);
}

TEST(Watch, ALookThatWasHeldUpHidesNoLeak) {
  for (std::size_t late = 0; late < kLeastWatchLooks; ++late) {
    for (const bool reads_late : {false, true}) {
      constexpr std::int64_t kDelay = 100;
      std::vector<std::int64_t> sizes;
      for (std::size_t look = 0; look < kLeastWatchLooks; ++look)
        sizes.push_back(10 + std::ssize(sizes) + (look > late || (look == late && reads_late) ? kDelay : 0));
      std::vector<TimedHeap> looks = looks_at(sizes);
      looks[late].duration_seconds = kDelay;
      for (std::size_t look = late + 1; look < looks.size(); ++look) looks[look].seconds += kDelay;
      EXPECT_EQ(cause_in(looks), GrowthCause::leak) << late << " " << reads_late;
    }
  }
}

TEST(Watch, OneLookMayMissAHolderButOneThatComesAndGoesIsNoLeak) {
  std::vector<TimedHeap> looks = looks_at({10, 12, 14, 16, 18, 20});
  looks[3].heap.holders.clear();
  EXPECT_EQ(cause_in(looks), GrowthCause::leak);
  looks[1].heap.holders.clear();
  EXPECT_EQ(cause_in(looks), std::nullopt);
}

TEST(Watch, OneStepASawtoothAndACacheThatHasFilledAreNoLeak) {
  EXPECT_EQ(cause_in(looks_at({1, 1, 1, 1, 1, 50})), std::nullopt);
  EXPECT_EQ(cause_in(looks_at({1, 5, 9, 2, 6, 10, 3, 7, 11})), std::nullopt);
  EXPECT_EQ(cause_in(looks_at({1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 10, 10})), GrowthCause::levelled);
  EXPECT_EQ(cause_in(looks_at({1, 2, 3, 4, 5})), std::nullopt);
}

TEST(Watch, ABoundExcusesACacheOnlyIfItIsNear) {
  EXPECT_EQ(cause_in(looks_at({1, 2, 3, 4, 5, 6}, {.most_entries = 64})), GrowthCause::bounded);
  EXPECT_EQ(cause_in(looks_at({1, 2, 3, 4, 5, 6}, {.most_entries = 100'000})), GrowthCause::leak);
}

TEST(Watch, ALibrarysCallMayEnlargeItsTensorsButNotKeepMore) {
  const HeapHolder in_call{.holder = {.is_of_library_call = true}, .content = Content::tensors, .amount = {.count = 4}};
  std::vector<TimedHeap> looks = looks_at({1, 2, 3, 4, 5, 6}, in_call);
  EXPECT_EQ(cause_in(looks), GrowthCause::in_a_call);
  looks.back().heap.holders[0].amount.count = 24;
  EXPECT_EQ(cause_in(looks), GrowthCause::leak);
}

TEST(Watch, AContainerIsFollowedWhenAnotherPathLeadsToIt) {
  std::vector<TimedHeap> looks = looks_at({1, 2, 3, 4, 5, 6}, {.address = 4096});
  for (const std::size_t look : {0U, 3U}) looks[look].heap.holders[0].holder.container = "handle(): cache";
  EXPECT_EQ(cause_in(looks), GrowthCause::leak);
}

TEST(Watch, RequestsOfRandomSizesAreSeldomALeakInTheFewestLooksAndNeverInMany) {
  std::mt19937 random(1);  // NOLINT(cert-msc32-c,cert-msc51-cpp): the test must repeat
  for (const auto& [looks, most_alarms] : {std::pair(kLeastWatchLooks, 10), {24, 0}}) {
    int alarms = 0;
    for (int trial = 0; trial < 3000; ++trial) {
      std::vector<std::int64_t> sizes(looks);
      std::ranges::generate(sizes, [&] { return random() % 100; });
      alarms += cause_in(looks_at(sizes)) == GrowthCause::leak ? 1 : 0;
    }
    EXPECT_LE(alarms, most_alarms) << looks;
  }
}

TEST(Inspect, APythonThatShutsDownDuringAWatchHasEndedThoughItsProcessLives) {
  const InspectedProcess process{
      .pid = 7, .looks = looks_at({1, 2}), .failure = {.trouble = LookTrouble::no_interpreter}};
  const Result result = judge_inspected(process, {.watch_seconds = 5}, false);
  EXPECT_EQ(result.status, Status::error);
  EXPECT_THAT(result.reason, testing::StartsWith("process 7 ended during the watch, and had 2 of the 6 looks"));
}

TEST(Inspect, AProcessIsNamedWithoutItsArguments) {
  EXPECT_EQ(program_in({"/venv/bin/python3", "-X", "dev", "-u", "/srv/app.py", "--user", "ada"}), "python3 app.py");
  EXPECT_EQ(program_in({"python", "-Im", "ipykernel_launcher", "-f", "k.json"}), "python -m ipykernel_launcher");
  EXPECT_EQ(program_in({"python", "-c", "key = 'hunter2'"}), "python -c");
  EXPECT_EQ(program_in({"gunicorn: worker [app:app]"}), "gunicorn: worker");
  EXPECT_EQ(program_in({"uwsgi", "--ini", "site.ini"}), "uwsgi");
}

}  // namespace
}  // namespace memprobe

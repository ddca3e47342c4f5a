#include "in_process/program/counting/test_memory.h"

#include "common/base/python_files.h"
#include "in_process/guard/signals.h"
#include "in_process/program/counting/mapping_table.h"
#include "in_process/program/counting/pauses.h"
#include "in_process/program/python/frames.h"
#include "in_process/program/python/interpreter.h"

namespace memprobe::guard {
namespace {

/// Above the budget, sites are listed again when the level has risen by this part, and holders by the second.
constexpr std::int64_t kPartsOfListedRise = 50;
constexpr std::int64_t kPartsOfPausedRise = 4;

/// The plugin sets these, and every allocation reads them.
constinit struct {
  std::atomic<pid_t> runner;
  std::atomic<std::uint32_t> number;
  std::atomic<TestPhase> phase;
  std::atomic<std::int64_t> budget_bytes;
  std::atomic<std::int64_t> retained_bytes;
  std::atomic<bool> has_arena;
  std::atomic<bool> has_room_for_small_sites;
  std::atomic<bool> is_over_budget;
} running_test{};

bool is_importing() {
  bool found = false;
  faults([&] {
    for (PythonFrames frames(python_thread()); !found && frames.advance();)
      found = frames.file_starts_with("<frozen importlib");
  });
  return found;
}

bool allocates_for_the_test(const LibraryInfo& caller) {
  if (caller.role == LibraryRole::interpreter || caller.role == LibraryRole::numpy || caller.role == LibraryRole::ffi)
    return true;
  return caller.role == LibraryRole::other && caller.owner == Owner::extension && caller.path != nullptr &&
         package_of(caller.path).empty();
}

bool is_of_call(const TestTag& tag) { return tag.test == running_test.number && tag.phase == TestPhase::call; }

/// Adds the bytes of the wanted blocks to their sites' listed bytes, that many times.
template <typename Wanted>
void list_blocks(Counts& counts, int times, Wanted is_wanted) {
  const auto add = [&](const LiveBlock& block) {
    if (block.site != kNoSite && is_wanted(block.tag)) counts.all_sites[block.site].listed_bytes += times * block.bytes;
  };
  counts.samples.for_each([&](std::uintptr_t, const Sample& sample) { add(sample); });
  for (const Mapped& one : counts.mappings()) add(one.block);
}

template <typename Wanted>
void list_anew(Counts& counts, Wanted is_wanted) {
  for (CountedSite& site : counts.sites()) site.listed_bytes = 0;
  list_blocks(counts, 1, is_wanted);
}

}  // namespace

bool runs_tests() { return running_test.runner.load(kRelaxed) == own_pid; }

std::uint32_t running_test_number() { return running_test.number; }

TestTag tag_for_test(BlockKind kind, const LibraryInfo* caller, bool is_arena) {
  if (!runs_tests() || kind == BlockKind::device_tensor || is_importing()) return {};
  const TestPhase phase = running_test.phase;
  // Python asks for an arena whenever its last one is full, with whoever's objects.
  if (is_arena && (phase == TestPhase::other || !running_test.has_arena.exchange(true))) return {};
  const bool is_own = kind == BlockKind::tensor || allocates_for_the_test(*caller);
  return {phase == TestPhase::other ? 0 : running_test.number.load(), is_own ? TestShare::own : TestShare::library,
          phase};
}

SiteStacks stacks_for_test(std::uint64_t block_bytes) {
  constexpr std::uint64_t kSmallBlockBytes = 64 << 10;
  const bool has_limit = running_test.budget_bytes != kNoTestLimit || running_test.retained_bytes != kNoTestLimit;
  const bool has_room = running_test.has_room_for_small_sites || block_bytes > kSmallBlockBytes;
  return has_limit && running_test.phase != TestPhase::other && has_room ? SiteStacks::both : SiteStacks::none;
}

void count_for_test(Counts& counts, TestTag tag, std::int64_t bytes) {
  if (tag.share == TestShare::none) return;
  TestCounts& test = counts.test;
  if (tag.test == running_test.number && tag.share == TestShare::own) test.kept_bytes += bytes;
  if (running_test.phase != TestPhase::call) return;
  if (tag.share == TestShare::own) test.own_bytes += bytes;
  if (tag.share == TestShare::library && is_of_call(tag)) test.library_bytes += bytes;
  const std::int64_t level = test.own_bytes + test.library_bytes;
  test.highest_own_bytes = std::max(test.highest_own_bytes, test.own_bytes);
  test.highest_bytes = std::max(test.highest_bytes, level);
  running_test.is_over_budget = running_test.budget_bytes != kNoTestLimit && level > running_test.budget_bytes;
  if (!running_test.is_over_budget || level <= test.listed_bytes + level / kPartsOfListedRise) return;
  test.listed_bytes = level;
  list_anew(counts, is_of_call);
}

bool should_pause_for_test(bool is_tensor) {
  bool should_pause = false;
  if (!running_test.is_over_budget || !runs_tests()) return false;
  with_counts([&](Counts& counts) {
    TestCounts& test = counts.test;
    const bool has_risen = test.own_bytes > std::max(test.paused_bytes + test.paused_bytes / kPartsOfPausedRise,
                                                     running_test.budget_bytes / 2);
    if (has_risen) test.paused_bytes = test.own_bytes;
    should_pause = has_risen || (is_tensor && levels.wants_next_tensor);
    if (should_pause) levels.wants_next_tensor = has_risen;
  });
  return should_pause;
}

void begin_test(std::int64_t budget_bytes, std::int64_t retained_bytes) {
  with_counts([&](Counts& counts) {
    counts.test = {};
    running_test.runner = own_pid;
    ++running_test.number;
    running_test.budget_bytes = budget_bytes;
    running_test.retained_bytes = retained_bytes;
    running_test.has_arena = false;
    running_test.has_room_for_small_sites = 2 * counts.sites().size() < kMaxCountedSites;
  });
}

/// Pages that were written in a phase count for it.
TestPhase enter_test_phase(TestPhase phase) {
  if (running_test.phase != TestPhase::other && levels.may_have_mapped_tensors) {
    const OwnWork own_work;
    with_counts([](Counts& counts) {
      recount_mappings(counts, MappingSize::piece);
      counts.time_for_files.run_if_due(running_test.budget_bytes != kNoTestLimit, [&] { recount_files(counts); });
    });
  }
  running_test.is_over_budget = levels.wants_next_tensor = false;
  return running_test.phase.exchange(phase);
}

std::int64_t bytes_kept_by_test() {
  std::int64_t bytes = 0;
  with_counts([&](const Counts& counts) { bytes = counts.test.kept_bytes; });
  return bytes;
}

/// What a library still has at the end of the call is a buffer for later calls too.
void write_test_memory(TestRecord record, Message& question) {
  const bool is_rise = record.question == TestQuestion::rise;
  record.limit_bytes = is_rise ? running_test.budget_bytes : running_test.retained_bytes;
  if (!is_rise && record.limit_bytes != kNoTestLimit && bytes_kept_by_test() > record.limit_bytes)
    pause_for(PauseReason::test_kept);
  with_counts([&](Counts& counts) {
    const TestCounts& test = counts.test;
    record.bytes =
        is_rise ? std::max(test.highest_own_bytes, test.highest_bytes - test.library_bytes) : test.kept_bytes;
    const bool is_over = record.limit_bytes != kNoTestLimit && record.bytes > record.limit_bytes;
    if (is_over && is_rise)
      list_blocks(counts, -1, [](TestTag tag) { return is_of_call(tag) && tag.share == TestShare::library; });
    if (is_over && !is_rise)
      list_anew(counts, [](TestTag tag) { return tag.test == running_test.number && tag.share == TestShare::own; });
    const std::span<CountedSite> sites = is_over ? counts.sites() : std::span<CountedSite>();
    record.sites = static_cast<std::uint32_t>(
        std::ranges::count_if(sites, [](const CountedSite& one) { return one.listed_bytes > 0; }));
    question.add(CountsPart::test, record);
    for (std::uint32_t site = 0; site < sites.size(); ++site) {
      if (sites[site].listed_bytes <= 0) continue;
      describe_site(counts, site);
      question.add(TestSiteRecord{site, sites[site].listed_bytes});
    }
  });
}

}  // namespace memprobe::guard

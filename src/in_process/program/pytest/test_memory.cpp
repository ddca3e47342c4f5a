#include "in_process/program/pytest/test_memory.h"

#include <utility>

#include "in_process/guard/signals.h"
#include "in_process/program/holders/live_blocks.h"
#include "in_process/program/holders/walks.h"
#include "in_process/program/runtime/process.h"
#include "in_process/program/runtime/python.h"
#include "in_process/program/runtime/python_frames.h"

namespace memprobe::guard {
namespace {

/// Above the budget, sites are listed again when the level has risen by this part, and holders by the second.
constexpr std::int64_t kPartsOfListedRise = 50;
constexpr std::int64_t kPartsOfWalkedRise = 4;

struct TestLevels {
  std::int64_t kept_bytes;
  // Above the start of the call.
  std::int64_t own_bytes;
  std::int64_t librarys_bytes;
  std::int64_t highest_own_bytes;
  std::int64_t highest_bytes;
  std::int64_t listed_bytes;
  std::int64_t walked_bytes;

  /// What a library still has at the end is a buffer for later calls too.
  [[nodiscard]] std::int64_t rise_bytes() const { return std::max(highest_own_bytes, highest_bytes - librarys_bytes); }
};

constinit std::atomic<pid_t> test_runner_pid = 0;
constinit std::atomic<std::uint32_t> test_number = 0;
constinit std::atomic<TestPhase> test_phase = TestPhase::other;
constinit std::atomic<std::int64_t> test_budget_bytes = kNoTestLimit;
constinit std::atomic<std::int64_t> test_retained_bytes = kNoTestLimit;
constinit std::atomic<bool> test_has_arena = false;
constinit std::atomic<bool> has_room_for_small_sites = true;
constinit std::atomic<bool> is_over_budget = false;
/// The block that was being made at the last walk had no holder yet.
constinit std::atomic<bool> wants_second_walk = false;
// `history_mutex` guards these.
constinit TestLevels test_levels{};
constinit std::array<std::int64_t, kMaxCountedSites> listed_site_bytes{};

bool is_importing() {
  bool found = false;
  faults([&] {
    for (PythonFrames frames(python_thread()); !found && frames.advance();) found = frames.is_of_importer();
  });
  return found;
}

bool allocates_for_the_test(const LibraryInfo& caller) {
  if (caller.role == LibraryRole::interpreter || caller.role == LibraryRole::numpy || caller.role == LibraryRole::ffi)
    return true;
  return caller.role == LibraryRole::other && caller.owner == Owner::extension && caller.path != nullptr &&
         !has_any(caller.path, {"-packages/"});
}

bool is_of_call(const LiveBlock& block) { return block.tag.test == test_number && block.tag.in_call; }

bool is_kept_by_test(const LiveBlock& block) {
  return block.tag.test == test_number && block.tag.share == TestShare::own;
}

template <bool (*kIsWanted)(const LiveBlock&)>
void list_sites() {
  std::fill_n(listed_site_bytes.begin(), counted_sites().size(), 0);
  visit_live_blocks(
      [](const LiveBlock& block) { listed_site_bytes[number_of(*block.site)] += kIsWanted(block) ? block.bytes : 0; });
}

void unlist_buffers_of_libraries() {
  visit_live_blocks([](const LiveBlock& block) {
    if (is_of_call(block) && block.tag.share == TestShare::librarys)
      listed_site_bytes[number_of(*block.site)] -= block.bytes;
  });
}

}  // namespace

bool runs_tests() { return test_runner_pid.load(std::memory_order_relaxed) == own_pid; }

TestTag tag_for_test(BlockKind kind, const LibraryInfo* caller) {
  if (!runs_tests() || kind == BlockKind::device_tensor || is_importing()) return {};
  const TestPhase phase = test_phase;
  // Python asks for an arena whenever its last one is full, with whoever's objects.
  const bool is_arena = kind == BlockKind::mapping && caller->role == LibraryRole::interpreter;
  if (is_arena && (phase == TestPhase::other || !test_has_arena.exchange(true))) return {};
  const bool is_own = kind == BlockKind::tensor || allocates_for_the_test(*caller);
  return {phase == TestPhase::other ? 0 : test_number.load(), is_own ? TestShare::own : TestShare::librarys,
          phase == TestPhase::call};
}

SiteStacks stacks_for_test(std::uint64_t block_bytes) {
  constexpr std::uint64_t kSmallBlockBytes = 64 << 10;
  const bool has_limit = test_budget_bytes != kNoTestLimit || test_retained_bytes != kNoTestLimit;
  return has_limit && test_phase != TestPhase::other && (has_room_for_small_sites || block_bytes > kSmallBlockBytes)
             ? SiteStacks::both
             : SiteStacks::none;
}

void count_for_test(TestTag tag, std::int64_t bytes) {
  if (tag.share == TestShare::none) return;
  TestLevels& levels = test_levels;
  const bool is_this_tests = tag.test == test_number;
  if (is_this_tests && tag.share == TestShare::own) levels.kept_bytes += bytes;
  if (test_phase != TestPhase::call) return;
  if (tag.share == TestShare::own) levels.own_bytes += bytes;
  if (tag.share == TestShare::librarys && is_this_tests && tag.in_call) levels.librarys_bytes += bytes;
  const std::int64_t level = levels.own_bytes + levels.librarys_bytes;
  levels.highest_own_bytes = std::max(levels.highest_own_bytes, levels.own_bytes);
  levels.highest_bytes = std::max(levels.highest_bytes, level);
  is_over_budget = test_budget_bytes != kNoTestLimit && level > test_budget_bytes;
  if (!is_over_budget || level <= levels.listed_bytes + level / kPartsOfListedRise) return;
  levels.listed_bytes = level;
  list_sites<is_of_call>();
}

void look_at_rise_of_test(const void* block, bool is_tensor) {
  if (!is_over_budget.load(std::memory_order_relaxed) || in_allocator || !runs_tests()) return;
  bool has_risen = false;
  {
    const Lock lock(history_mutex());
    TestLevels& levels = test_levels;
    has_risen = levels.own_bytes >
                std::max(levels.walked_bytes + levels.walked_bytes / kPartsOfWalkedRise, test_budget_bytes / 2);
    if (has_risen) levels.walked_bytes = levels.own_bytes;
  }
  if (has_risen) wants_second_walk = true;
  if (has_risen || (is_tensor && wants_second_walk.exchange(false))) walk_for_test(is_of_call, block);
}

void begin_test(std::int64_t budget_bytes, std::int64_t retained_bytes) {
  const Lock lock(history_mutex());
  test_runner_pid = own_pid;
  ++test_number;
  test_levels = {};
  test_budget_bytes = budget_bytes;
  test_retained_bytes = retained_bytes;
  test_has_arena = wants_second_walk = false;
  has_room_for_small_sites = 2 * counted_sites().size() < kMaxCountedSites;
}

TestPhase enter_test_phase(TestPhase phase) {
  is_over_budget = false;
  return test_phase.exchange(phase);
}

std::int64_t bytes_kept_by_test() {
  const Lock lock(history_mutex());
  return test_levels.kept_bytes;
}

void send_test_memory(TestRecord& record, Connection& connection) {
  const bool is_rise = record.question == TestQuestion::rise;
  record.limit_bytes = is_rise ? test_budget_bytes : test_retained_bytes;
  const Lock lock(history_mutex());
  record.bytes = is_rise ? test_levels.rise_bytes() : test_levels.kept_bytes;
  const bool is_over = record.limit_bytes != kNoTestLimit && record.bytes > record.limit_bytes;
  if (is_over) is_rise ? unlist_buffers_of_libraries() : list_sites<is_kept_by_test>();
  const std::span<CountedSite> listed = is_over ? counted_sites() : std::span<CountedSite>();
  const auto is_listed = [](const CountedSite& site) { return listed_site_bytes[number_of(site)] > 0; };
  record.sites = static_cast<std::uint32_t>(std::ranges::count_if(listed, is_listed));
  connection.send(&record, sizeof record);
  for (const CountedSite& site : listed) {
    if (!is_listed(site)) continue;
    const TestSiteRecord held{number_of(site), listed_site_bytes[number_of(site)]};
    connection.send(&held, sizeof held);
    send_site(site, connection);
  }
}

void find_holders_for_test(TestQuestion question) {
  if (question == TestQuestion::kept && test_retained_bytes != kNoTestLimit &&
      bytes_kept_by_test() > test_retained_bytes)
    walk_for_test(is_kept_by_test, nullptr);
  finish_walk_for_test();
}

}  // namespace memprobe::guard

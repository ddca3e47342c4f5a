#include "target/program/holders/walks.h"

#include <utility>

#include "target/program/faults/blocks.h"
#include "target/program/holders/holdings.h"
#include "target/program/holders/python_objects.h"
#include "target/program/memory/moments.h"
#include "target/program/memory/peak.h"
#include "target/program/runtime/process.h"

namespace memprobe::guard {
namespace {

/// A peak may rise by a hundredth before the next walk, or by up to a quarter if walks take this long.
constexpr std::int64_t kNanosecondsOfDearWalk = 50'000'000;
/// A lesser rise is looked at as far as this share of the time allows, as is growth.
constexpr std::int64_t kTimePerWalkingTime = 50;
constexpr std::int64_t kFirstCreditNanoseconds = 20'000'000;
/// Growth gets more at first, as a verdict needs its holders.
constexpr std::int64_t kGrowthCreditNanoseconds = 2'000'000'000;
constexpr std::int64_t kPartsOfLeastRise = 200;
/// Less than this share can give no saving.
constexpr std::int64_t kPartsOfLeastUnexplained = 20;
constexpr unsigned kRisesOfGrowth = 3;

struct SiteGrowth {
  std::int64_t floor_bytes;
  std::int64_t walked_bytes;
  unsigned rises;
};

enum class WalkState : std::uint8_t { none, under_way, finished };

struct WalkHistory {
  std::int64_t highest_live_bytes;
  std::int64_t nanoseconds_from_variables;  ///< of the last walk, and the next of the last that went on
  std::int64_t nanoseconds_for_the_rest;
  std::int64_t spent_nanoseconds;
  std::int64_t began_nanoseconds;
  bool left_much_unexplained;
  bool was_late;   ///< nobody waits again, as the GIL's holder may be waiting for the asker
  bool is_behind;  ///< a walk for growth is due, and has no time yet
};

constinit std::atomic<bool> can_walk = false;
constinit std::atomic<WalkState> walk_state = WalkState::none;
constinit std::atomic<std::uint32_t> walk_count = 0;
constinit std::atomic<std::int64_t> least_bytes_for_walk = 0;
// Whoever has set `walk_state` to `under_way` owns these.
constinit WalkHistory walk_history{};
constinit WalkRequest walk_request{};
constinit bool walk_is_for_peak = false;
constinit Message walk_message;
/// `history_mutex` guards it.
constinit std::array<SiteGrowth, kMaxCountedSites> growth_of_sites{};

bool is_growing(const CountedSite& site) { return growth_of_sites[number_of(site)].rises >= kRisesOfGrowth; }

void walk_with_gil() {
  const WalkOutcome outcome = find_holdings(walk_request, walk_message);
  WalkHistory& history = walk_history;
  history.spent_nanoseconds += now_nanoseconds(CLOCK_THREAD_CPUTIME_ID);
  history.nanoseconds_from_variables = outcome.nanoseconds_from_variables;
  if (outcome.nanoseconds_for_the_rest != 0) history.nanoseconds_for_the_rest = outcome.nanoseconds_for_the_rest;
  if (walk_is_for_peak) history.left_much_unexplained = outcome.left_much_unexplained;
  if (!outcome.is_complete) {
    walk_message.clear();
    can_walk = false;
    ++program->stopped_walks;
  }
  walk_state = WalkState::finished;
}

constinit PythonTask walk_task{.prepare = [] { above_peak_is_ours = in_allocator = true; }, .work = walk_with_gil};

bool has_time(std::int64_t credit_nanoseconds) {
  const WalkHistory& history = walk_history;
  const std::int64_t earned = (now_nanoseconds() - history.began_nanoseconds) / kTimePerWalkingTime;
  return history.spent_nanoseconds + history.nanoseconds_from_variables < credit_nanoseconds + earned;
}

std::int64_t rise_worth(std::int64_t nanoseconds, std::int64_t live_bytes) {
  const double share = static_cast<double>(nanoseconds) / kNanosecondsOfDearWalk / 4;
  return static_cast<std::int64_t>(std::clamp(share, 0.01, 0.25) * static_cast<double>(live_bytes));
}

/// `plan` fills in the request, and says whether a walk is due.
template <typename Plan>
void walk_if(Plan plan) {
  if (in_allocator || proving || !python_is_watched()) return;
  const SavedErrno saved_errno;
  const RecursionGuard guard;
  send_finished_walk();
  WalkState idle = WalkState::none;
  if (!can_walk || walk_task.is_running() || !walk_state.compare_exchange_strong(idle, WalkState::under_way)) return;
  const bool waits = can_ask_python() && !walk_history.was_late;
  if (!plan()) return walk_state.store(WalkState::none);
  walk_request.number = ++walk_count;
  ++program->late_walks;
  if (!walk_task.start(waits)) return walk_state.store(WalkState::none);
  if (waits && walk_task.is_running()) walk_history.was_late = true;
  send_finished_walk();
}

void plan_for_peak(const void* block, std::int64_t live_bytes, std::int64_t least_new_bytes) {
  walk_is_for_peak = true;
  walk_request = {0, is_large_site, block, live_bytes / kPartsOfLeastUnexplained, least_new_bytes, true};
}

/// The bytes of the sites that keep growing, and how many of those are new to a site that has doubled since its walk.
std::pair<std::int64_t, std::int64_t> look_at_growth() {
  const Lock lock(history_mutex());
  std::pair<std::int64_t, std::int64_t> bytes;
  for (const CountedSite& site : counted_sites()) {
    SiteGrowth& growth = growth_of_sites[number_of(site)];
    if (site.kind >= BlockKind::copied) continue;
    if (site.sent_bytes > growth.floor_bytes) ++growth.rises;
    if (2 * site.sent_bytes < growth.floor_bytes) growth.rises = 0;
    if (growth.rises == 0 || site.sent_bytes > growth.floor_bytes) growth.floor_bytes = site.sent_bytes;
    if (!is_growing(site)) continue;
    bytes.first += site.sent_bytes;
    if (site.sent_bytes > 2 * growth.walked_bytes) bytes.second += site.sent_bytes - growth.walked_bytes;
  }
  return bytes;
}

/// A site that has only just begun to grow may belong to the same cause.
bool take_for_growth(const CountedSite& site) {
  SiteGrowth& growth = growth_of_sites[number_of(site)];
  if (is_growing(site)) growth.walked_bytes = std::max(growth.walked_bytes, site.sent_bytes);
  return growth.rises != 0;
}

}  // namespace

void prepare_for_walks() {
  if (!counts_bytes()) return;
  can_walk = learn_python_objects();
  if (!can_walk) ++program->impossible_walks;
  walk_history.began_nanoseconds = now_nanoseconds();
}

void walk_if_peak_rose(const void* block) {
  if (!has_told_peak()) return;
  if (walk_state.load(std::memory_order_relaxed) == WalkState::finished && !in_allocator) send_finished_walk();
  const std::int64_t live_bytes = touched_live_bytes();
  const std::int64_t least_rise = live_bytes / kPartsOfLeastRise;
  if (live_bytes < least_bytes_for_walk || live_bytes + least_rise < program->peak_live.load().bytes()) return;
  walk_if([&] {
    WalkHistory& history = walk_history;
    const std::int64_t rise = live_bytes - history.highest_live_bytes;
    const bool has_spare_time = has_time(kFirstCreditNanoseconds);
    const bool has_time_for_all = has_time(-history.nanoseconds_for_the_rest);
    if (rise < rise_worth(history.nanoseconds_from_variables, live_bytes) && !(has_spare_time && rise > least_rise) &&
        !(has_time_for_all && history.left_much_unexplained))
      return false;
    history.highest_live_bytes = std::max(history.highest_live_bytes, live_bytes);
    least_bytes_for_walk = history.highest_live_bytes - least_rise;
    plan_for_peak(block, live_bytes,
                  has_time_for_all ? least_rise : rise_worth(history.nanoseconds_for_the_rest, live_bytes));
    return true;
  });
}

void walk_at_refusal() {
  walk_if([] {
    plan_for_peak(nullptr, touched_live_bytes(), 0);
    return has_time(kGrowthCreditNanoseconds);
  });
}

void walk_if_sites_grew() {
  static constexpr std::int64_t kLeastWalkedBytes = 32 << 10;
  if (!settings->options.leaks) return;
  walk_if([] {
    const auto [bytes, new_bytes] = look_at_growth();
    const bool is_due = new_bytes >= std::max(settings->options.tolerance_bytes / 4, kLeastWalkedBytes);
    const bool is_behind = is_due && !has_time(kGrowthCreditNanoseconds);
    if (std::exchange(walk_history.is_behind, is_behind) != is_behind)
      is_behind ? ++program->late_walks : --program->late_walks;
    walk_is_for_peak = false;
    walk_request = {0, take_for_growth, nullptr, bytes / kPartsOfLeastUnexplained, 0, false};
    return is_due && !is_behind;
  });
}

void send_finished_walk() {
  WalkState finished = WalkState::finished;
  if (!walk_state.compare_exchange_strong(finished, WalkState::under_way)) return;
  const SavedErrno saved_errno;
  const RecursionGuard guard;
  Connection connection;
  connection.send(walk_message.bytes().data(), walk_message.bytes().size());
  if (connection.finish()) --program->late_walks;
  walk_message.clear();
  walk_state = WalkState::none;
}

std::uint32_t walks_begun() { return walk_count; }

/// A walk cannot be in the middle of its objects, as Python forks with the GIL. After any other fork, Python is not
/// used.
void forget_walks_after_fork() {
  if (!counts_bytes()) return;
  walk_message.clear();
  walk_state = WalkState::none;
  walk_count = 0;
  walk_history = {.nanoseconds_from_variables = walk_history.nanoseconds_from_variables,
                  .nanoseconds_for_the_rest = walk_history.nanoseconds_for_the_rest,
                  .began_nanoseconds = now_nanoseconds()};
}

void forget_growth_of_sites() {
  for (const CountedSite& site : counted_sites()) {
    if (site.bytes != 0 || growth_of_sites[number_of(site)].rises != 0) growth_of_sites[number_of(site)] = {site.bytes};
  }
}

}  // namespace memprobe::guard

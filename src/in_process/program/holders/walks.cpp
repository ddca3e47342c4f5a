#include "in_process/program/holders/walks.h"

#include <bitset>
#include <utility>

#include "in_process/program/faults/blocks.h"
#include "in_process/program/holders/growing_sites.h"
#include "in_process/program/holders/holdings.h"
#include "in_process/program/holders/python_objects.h"
#include "in_process/program/memory/moments.h"
#include "in_process/program/memory/peak.h"
#include "in_process/program/runtime/process.h"

namespace memprobe::guard {
namespace {

/// A peak may rise by a hundredth before the next walk, or by up to a quarter if walks take this long.
constexpr std::int64_t kNanosecondsOfDearWalk = 50'000'000;
/// A lesser rise is looked at as far as this share of the time allows, as is growth.
constexpr std::int64_t kTimePerWalkingTime = 80;
constexpr std::int64_t kFirstCreditNanoseconds = 20'000'000;
/// What a report cannot do without gets more at first.
constexpr std::int64_t kLargeCreditNanoseconds = 2'000'000'000;
/// So does memory that no variable explains, as it may be garbage.
constexpr std::int64_t kUnexplainedCreditNanoseconds = 400'000'000;
/// What a walk over all objects takes after `import torch`.
constexpr std::int64_t kNanosecondsForTorch = 200'000'000;
constexpr std::int64_t kPartsOfLeastRise = 200;
/// Less than this share can give no saving.
constexpr std::int64_t kPartsOfLeastUnexplained = 20;

enum class WalkState : std::uint8_t { none, under_way, finished };

struct WalkedPeak {
  std::int64_t highest_live_bytes;
  std::int64_t live_bytes_at_all;      ///< at the last walk that went on to all objects
  std::uint32_t stack_of_large_block;  ///< that was being made at the last walk, or 0
  bool left_much_unexplained;
};

struct WalkHistory {
  std::array<WalkedPeak, kSpaces> peaks;
  std::int64_t nanoseconds_from_variables;  ///< of the last walk, and the next of the last that went on
  std::int64_t nanoseconds_for_the_rest;
  std::int64_t spent_nanoseconds;
  std::int64_t began_nanoseconds;
  std::int64_t nanoseconds_then;  ///< this and the next at the last walk for growth
  std::uint64_t progress_then;
  std::bitset<kMaxCountedSites> walked_sites;  ///< for a peak
  bool is_behind;                              ///< a walk for growth is due, and has no time yet
};

constinit std::atomic<bool> can_walk = false;
/// Nobody waits again, as the GIL's holder may be waiting for the asker.
constinit std::atomic<bool> walk_was_late = false;
constinit std::atomic<WalkState> walk_state = WalkState::none;
constinit std::atomic<std::uint32_t> walk_count = 0;
constinit std::array<std::atomic<std::int64_t>, kSpaces> least_bytes_for_walks{};
// Whoever has set `walk_state` to `under_way` owns these.
constinit WalkHistory walk_history{};
constinit WalkRequest walk_request{};
constinit Message walk_message;

void walk_with_gil() {
  const WalkOutcome outcome = find_holdings(walk_request, walk_message);
  WalkHistory& history = walk_history;
  WalkedPeak& peak = history.peaks[walk_request.space];
  history.spent_nanoseconds += now_nanoseconds(CLOCK_THREAD_CPUTIME_ID);
  history.nanoseconds_from_variables = outcome.nanoseconds_from_variables;
  if (outcome.nanoseconds_for_the_rest != 0) {
    history.nanoseconds_for_the_rest = outcome.nanoseconds_for_the_rest;
    if (walk_request.is_for_peak) peak.live_bytes_at_all = peak.highest_live_bytes;
  }
  if (walk_request.is_for_peak) peak.left_much_unexplained = outcome.left_much_unexplained;
  if (!outcome.is_complete) {
    walk_message.clear();
    can_walk = false;
    ++program->stopped_walks;
  }
  walk_state = WalkState::finished;
}

/// Its asker could not get far anyway while a walk has the GIL.
constinit PythonTask walk_task{
    .prepare = [] { above_peak_is_ours = in_allocator = true; }, .work = walk_with_gil, .working_seconds = 30};

bool has_time(std::int64_t credit_nanoseconds) {
  const WalkHistory& history = walk_history;
  const std::int64_t earned = (now_nanoseconds() - history.began_nanoseconds) / kTimePerWalkingTime;
  return history.spent_nanoseconds + history.nanoseconds_from_variables < credit_nanoseconds + earned;
}

bool has_time_for_all() { return has_time(-std::max(walk_history.nanoseconds_for_the_rest, kNanosecondsForTorch)); }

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
  const bool waits = can_ask_python() && !walk_was_late;
  if (!plan()) return walk_state.store(WalkState::none);
  walk_request.number = ++walk_count;
  walk_request.has_spare_time = has_time_for_all();
  ++program->late_walks;
  if (!walk_task.start(waits)) return walk_state.store(WalkState::none);
  if (waits && walk_task.is_running()) walk_was_late = true;
  send_finished_walk();
}

/// One that nobody waited for would keep this moment from having its own.
void wait_for_earlier_walk() {
  const SavedErrno saved_errno;
  if (walk_task.is_running() && !walk_was_late && can_ask_python() && !walk_task.wait()) walk_was_late = true;
}

/// A later moment may be barely higher, and yet have other sites. Even one line's site changes as Python specialises
/// its calls.
std::int64_t unwalked_bytes(Space space) {
  const Lock lock(history_mutex());
  std::int64_t bytes = 0;
  for (const std::uint32_t number : sites_that_were_large()) {
    const CountedSite& site = counted_sites()[number];
    if (!walk_history.walked_sites[number] && site.space == space && is_large_site(site)) bytes += site.bytes;
  }
  return bytes;
}

void mark_large_sites_as_walked(Space space) {
  const Lock lock(history_mutex());
  for (const std::uint32_t number : sites_that_were_large()) {
    const CountedSite& site = counted_sites()[number];
    if (site.space == space && is_large_site(site)) walk_history.walked_sites[number] = true;
  }
}

/// Beside a rise: the large block that was being made at the last walk has a holder by now, much is at sites that no
/// walk has seen, or there is time to look for what the last one could not explain.
bool is_due_for_peak(std::int64_t live_bytes, const CountedSite& site) {
  const WalkHistory& history = walk_history;
  const WalkedPeak& peak = history.peaks[site.space];
  const std::int64_t rise = live_bytes - peak.highest_live_bytes;
  const std::int64_t much = live_bytes / kPartsOfLeastUnexplained;
  const bool has_gone_on =
      peak.stack_of_large_block != 0 && site.python_stack != peak.stack_of_large_block && site.block_bytes < much;
  const bool has_other_sites = rise > 0 && unwalked_bytes(site.space) >= much;
  return rise >= rise_worth(history.nanoseconds_from_variables, live_bytes) ||
         (rise > live_bytes / kPartsOfLeastRise && has_time(kFirstCreditNanoseconds)) ||
         ((has_gone_on || has_other_sites) && has_time(kLargeCreditNanoseconds)) ||
         (peak.left_much_unexplained && has_time_for_all());
}

void plan_for_peak(Space space, const void* block, std::int64_t live_bytes, std::int64_t least_new_bytes) {
  const auto is_wanted = [](const LiveBlock& one) {
    return one.site->space == walk_request.space && is_large_site(*one.site);
  };
  walk_request = {0, is_wanted, block, live_bytes / kPartsOfLeastUnexplained, least_new_bytes, true, space};
}

}  // namespace

void prepare_for_walks() {
  if (!counts_bytes()) return;
  can_walk = learn_python_objects();
  if (!can_walk) ++program->impossible_walks;
  walk_history.began_nanoseconds = now_nanoseconds();
}

void walk_if_peak_rose(const void* block, const CountedSite& site) {
  if (!has_told_peak(site.space) || in_allocator) return;
  if (walk_state.load(std::memory_order_relaxed) == WalkState::finished) send_finished_walk();
  std::atomic<std::int64_t>& least_bytes_for_walk = least_bytes_for_walks[site.space];
  const std::int64_t live_bytes = live_bytes_in(site.space);
  const std::int64_t least_rise = live_bytes / kPartsOfLeastRise;
  if (live_bytes < least_bytes_for_walk || live_bytes + least_rise < program->peak_live[site.space].load().bytes())
    return;
  if (live_bytes > least_bytes_for_walk + 2 * least_rise) wait_for_earlier_walk();
  walk_if([&] {
    if (!is_due_for_peak(live_bytes, site)) return false;
    const WalkHistory& history = walk_history;
    WalkedPeak& peak = walk_history.peaks[site.space];
    const std::int64_t much = live_bytes / kPartsOfLeastUnexplained;
    peak.highest_live_bytes = std::max(peak.highest_live_bytes, live_bytes);
    peak.stack_of_large_block = site.block_bytes >= much ? site.python_stack : 0;
    least_bytes_for_walk = peak.highest_live_bytes - least_rise;
    const bool rose_much =
        live_bytes - peak.live_bytes_at_all >= rise_worth(history.nanoseconds_for_the_rest, live_bytes);
    const std::int64_t least_new_bytes = has_time(kUnexplainedCreditNanoseconds) ? much : INT64_MAX;
    mark_large_sites_as_walked(site.space);
    plan_for_peak(site.space, block, live_bytes, rose_much || has_time_for_all() ? 0 : least_new_bytes);
    return true;
  });
}

void walk_at_refusal(Space space) {
  wait_for_earlier_walk();
  walk_if([&] {
    plan_for_peak(space, nullptr, live_bytes_in(space), 0);
    return has_time(kLargeCreditNanoseconds);
  });
}

void walk_if_sites_grew(const void* block) {
  static constexpr std::int64_t kLeastWalkedBytes = 32 << 10;
  if (!settings->options.leaks) return;
  walk_if([&] {
    WalkHistory& history = walk_history;
    const Lock lock(history_mutex());
    const Growth growth = look_at_growth();
    const bool is_due = growth.new_bytes >= std::max(settings->options.tolerance_bytes / 4, kLeastWalkedBytes);
    const bool is_behind = is_due && !has_time(kLargeCreditNanoseconds);
    if (std::exchange(history.is_behind, is_behind) != is_behind)
      is_behind ? ++program->late_walks : --program->late_walks;
    // In a program's first step, one site after another grows.
    const bool is_too_soon = now_nanoseconds() - history.nanoseconds_then < 10 * history.nanoseconds_from_variables &&
                             2 * progress_in_history() < 3 * history.progress_then;
    if (!is_due || is_behind || is_too_soon) return false;
    history.nanoseconds_then = now_nanoseconds();
    history.progress_then = progress_in_history();
    note_walk_for_growth();
    walk_request = {0, is_part_of_growth, block, growth.bytes / kPartsOfLeastUnexplained, 0, false};
    return true;
  });
}

void walk_for_test(bool (*is_wanted)(const LiveBlock&), const void* new_block) {
  constexpr std::int64_t kLeastUnexplainedBytes = 64 << 10;
  wait_for_earlier_walk();
  walk_if([&] {
    walk_request = {0, is_wanted, new_block, kLeastUnexplainedBytes, 0, true};
    return true;
  });
}

void finish_walk_for_test() {
  walk_was_late = false;
  wait_for_earlier_walk();
  send_finished_walk();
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
  if (walk_state != WalkState::none) resume_collector();
  walk_message.clear();
  walk_state = WalkState::none;
  walk_count = 0;
  walk_history = {.nanoseconds_from_variables = walk_history.nanoseconds_from_variables,
                  .nanoseconds_for_the_rest = walk_history.nanoseconds_for_the_rest,
                  .began_nanoseconds = now_nanoseconds()};
}

}  // namespace memprobe::guard

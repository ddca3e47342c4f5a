#include "in_process/program/memory/history.h"

#include <span>
#include <utility>

#include "in_process/guard/address_table.h"
#include "in_process/program/holders/growing_sites.h"
#include "in_process/program/memory/copied_pages.h"
#include "in_process/program/memory/mapped_bytes.h"
#include "in_process/program/memory/peak.h"
#include "in_process/program/memory/resident.h"
#include "in_process/program/memory/steps.h"
#include "in_process/program/runtime/connection.h"
#include "in_process/program/runtime/process.h"
#include "in_process/program/runtime/python.h"
#include "in_process/program/runtime/python_stacks.h"
#include "in_process/program/runtime/sites.h"

namespace memprobe::guard {
namespace {

constexpr std::uint64_t kTicksPerSpan = 8;
constexpr std::size_t kMaxCompilerSites = 2048;
constexpr std::size_t kBlockKinds = 7;
/// A program may build a few data sets. One that goes back and forth for longer is at its work.
constexpr unsigned kMaxRestarts = 4;
/// However long a run is, about this many looks at its pages fall into its later two thirds.
constexpr std::uint64_t kLooksPerRun = 48;
constexpr RawStack kNoStack{};

struct Clock {
  std::uint64_t progress;
  std::uint64_t constructor_progress;
  std::uint64_t next_look;
  unsigned restarts;
  std::uint64_t ticks;  ///< in this span
  std::size_t spans;
  double work_since_sum;
  bool behind;  ///< the last span could not be sent
};

pthread_mutex_t history_lock = PTHREAD_MUTEX_INITIALIZER;

constinit std::atomic<std::int64_t> live_bytes = 0;
constinit std::atomic<std::int64_t> untouched_bytes = 0;
constinit std::atomic<std::int64_t> least_live_bytes = 0;
constinit std::atomic<std::int64_t> most_live_bytes = 0;
constinit std::atomic<std::int64_t> device_bytes = 0;
constinit std::array<std::atomic<std::int64_t>, kSpaces> bytes_by_device{};
constinit std::atomic<std::int64_t> least_device_bytes = 0;
constinit std::atomic<std::uint64_t> span_progress = kFirstSpanProgress;
constinit std::atomic<std::uint64_t> libraries_loaded = 0;
constinit std::atomic<std::size_t> compiler_sites = 0;

constinit Clock history_clock{};
constinit std::uint64_t earlier_progress = 0;
constinit std::int64_t allocated_bytes = 0;
constinit std::int64_t allocated_device_bytes = 0;
constinit std::uint64_t libraries_told = 0;
constinit AddressTable<std::uint64_t> work_first_seen;
constinit AddressTable<CountedSite*> counted_sites_by_hash;
constinit std::array<CountedSite, kMaxCountedSites> all_counted_sites{};

std::uint64_t hash_of(const CountedSite& site) {
  return mix(mix(address_of(site.stack), site.python_stack),
             static_cast<std::uint64_t>(site.kind) * kSpaces + site.space) |
         1U;
}

/// The last few places are kept for a site without stacks of each kind, which those share that find no room.
CountedSite* intern_counted_site(CountedSite wanted) {
  if (counted_sites_by_hash.size() >= kMaxCountedSites - kBlockKinds - kSpaces &&
      counted_sites_by_hash.find(hash_of(wanted)) == nullptr)
    wanted = {&kNoStack, 0, wanted.kind, wanted.space};
  if (CountedSite* const* known = counted_sites_by_hash.find(hash_of(wanted))) return *known;
  CountedSite& site = all_counted_sites[counted_sites_by_hash.size()] = wanted;
  return counted_sites_by_hash.insert(hash_of(wanted), &site) ? &site : nullptr;
}

MemorySpan span_so_far() {
  return {.seconds = static_cast<double>(now_nanoseconds()) / 1e9,
          .least_live_bytes = least_live_bytes,
          .most_live_bytes = most_live_bytes,
          .resident_bytes = own_resident_bytes(),
          .allocated_bytes = allocated_bytes,
          .work_since = history_clock.work_since_sum / static_cast<double>(history_clock.ticks),
          .least_device_bytes = least_device_bytes,
          .allocated_device_bytes = allocated_device_bytes,
          .untouched_bytes = untouched_bytes,
          .unaccounted_bytes = unaccounted_bytes(),
          .tensors_so_far = tensors_so_far(),
          .tensors_per_step = tensors_per_step()};
}

bool has_changed(const CountedSite& site) { return site.least_bytes != site.sent_bytes; }

void send_change(const CountedSite& site, Connection& connection) {
  const SiteChange change{number_of(site), !site.described, site.least_bytes - site.sent_bytes};
  connection.send(&change, sizeof change);
  if (change.is_new) send_site(site, connection);
}

bool send_span() {
  const std::uint64_t libraries = libraries_loaded;
  SpanRecord record{.first = history_clock.spans == 0,
                    .replaces_history = history_clock.restarts != 0,
                    .forked = fork_depth != 0,
                    .has_python = runs_python(),
                    .new_libraries = history_clock.spans == 0 || libraries != libraries_told,
                    .changes = static_cast<std::uint32_t>(std::ranges::count_if(counted_sites(), has_changed)),
                    .span = span_so_far()};
  if (record.span.resident_bytes < 0) return false;
  read_rank(record.rank);
  Connection connection;
  connection.send(&record, sizeof record);
  for (const CountedSite& site : counted_sites()) {
    if (has_changed(site)) send_change(site, connection);
  }
  if (!(record.new_libraries ? connection.finish_and_wait() : connection.finish())) return false;
  libraries_told = libraries;
  return true;
}

void restart_extremes() {
  least_live_bytes = most_live_bytes = live_bytes + untouched_bytes;
  least_device_bytes = device_bytes.load();
}

void begin_span() {
  history_clock.ticks = 0;
  history_clock.work_since_sum = 0;
  allocated_bytes = allocated_device_bytes = 0;
  restart_extremes();
  for (CountedSite& site : counted_sites()) {
    site.described = site.described || has_changed(site);
    site.sent_bytes = std::exchange(site.least_bytes, site.bytes);
  }
}

}  // namespace

std::span<CountedSite> counted_sites() { return {all_counted_sites.data(), counted_sites_by_hash.size()}; }

std::uint32_t number_of(const CountedSite& site) {
  return static_cast<std::uint32_t>(&site - all_counted_sites.data());
}

void send_site(const CountedSite& site, Connection& connection) {
  const SiteRecord record{site.kind, *site.stack, site.block_bytes};
  connection.send(&record, sizeof record);
  send_python_stack(site.python_stack, connection);
}

std::int64_t touched_live_bytes() { return live_bytes.load(std::memory_order_relaxed); }

std::int64_t live_bytes_in(Space space) {
  return space == kHostSpace ? touched_live_bytes() : bytes_by_device[space].load();
}

/// Two threads may race for an extreme, which then is off by one block.
void change_live_bytes(std::int64_t bytes, std::int64_t untouched) {
  constexpr auto kRelaxed = std::memory_order_relaxed;
  const std::int64_t touched = live_bytes.fetch_add(bytes, kRelaxed) + bytes;
  note_live_bytes(kHostSpace, touched);
  if (untouched != 0) untouched_bytes += untouched;
  const std::int64_t now = touched + untouched_bytes.load(kRelaxed);
  if (now < least_live_bytes.load(kRelaxed)) least_live_bytes.store(now, kRelaxed);
  if (now > most_live_bytes.load(kRelaxed)) most_live_bytes.store(now, kRelaxed);
}

void change_device_bytes(Space space, std::int64_t bytes) {
  note_live_bytes(space, bytes_by_device[space] += bytes);
  if (const std::int64_t now = device_bytes += bytes; now < least_device_bytes) least_device_bytes = now;
}

CountedSite* find_counted_site(BlockKind kind, SiteStacks stacks, Space space) {
  const bool compiling = stacks == SiteStacks::both_if_room;
  const bool wants_stacks = compiling ? compiler_sites < kMaxCompilerSites : stacks != SiteStacks::none;
  CountedSite wanted{wants_stacks ? &current_site(nullptr).stack : &kNoStack,
                     wants_stacks && stacks != SiteStacks::native ? current_python_stack() : 0, kind, space};
  // A GPU's backward pass runs on a thread of its own, for which the main one waits.
  if (wants_stacks && space != kHostSpace && wanted.python_stack == 0)
    wanted.python_stack = python_stack_of(oldest_python_thread());
  {
    const Lock lock(history_lock);
    if (CountedSite* const* known = counted_sites_by_hash.find(hash_of(wanted))) return *known;
  }
  libraries_loaded = library_changes();
  const Lock lock(history_lock);
  compiler_sites += compiling ? 1 : 0;
  return intern_counted_site(wanted);
}

pthread_mutex_t& history_mutex() { return history_lock; }

void change_held_bytes(CountedSite* site, std::int64_t bytes) {
  if (site == nullptr) return;
  (site->kind == BlockKind::device_tensor ? allocated_device_bytes : allocated_bytes) +=
      std::max<std::int64_t>(bytes, 0);
  site->bytes += bytes;
  site->least_bytes = std::min(site->least_bytes, site->bytes);
}

void add_bytes_beside(const CountedSite* site, BlockKind kind, std::int64_t bytes) {
  if (bytes == 0) return;
  const CountedSite wanted{site != nullptr ? site->stack : &kNoStack, site != nullptr ? site->python_stack : 0, kind};
  if (CountedSite* beside = intern_counted_site(wanted)) beside->least_bytes = beside->bytes += bytes;
}

void clear_bytes_of(BlockKind kind) {
  for (CountedSite& site : counted_sites()) {
    if (site.kind == kind) site.least_bytes = site.bytes = 0;
  }
}

std::uint64_t progress_ever() { return earlier_progress + history_clock.progress; }

std::uint64_t progress_in_history() { return history_clock.progress; }

std::uint64_t progress_per_tick() { return span_progress.load(std::memory_order_relaxed) / kTicksPerSpan; }

bool add_progress(std::uint64_t work, bool in_constructor) {
  Clock& clock = history_clock;
  // Not at the very first tick, which a helper thread may have made during an import.
  if (clock.spans == 0 && clock.ticks == kTicksPerSpan - 1) {
    recount_mappings(MappingSize::pool);
    restart_extremes();
  }
  const std::uint64_t* first_seen = work_first_seen.find(work | 1U);
  clock.work_since_sum += static_cast<double>(first_seen != nullptr ? *first_seen : clock.progress);
  if (first_seen == nullptr) work_first_seen.insert(work | 1U, clock.progress);
  clock.progress += progress_per_tick();
  clock.constructor_progress += in_constructor ? progress_per_tick() : 0;
  if (++clock.ticks % kTicksPerSpan != 0) return false;

  if (settings->options.leaks) count_copied_pages();
  // A span that cannot be sent goes on, and is tried again.
  const bool behind = settings->options.leaks && !send_span();
  if (std::exchange(clock.behind, behind) != behind)
    behind ? ++program->unheard_processes : --program->unheard_processes;
  if (behind) return false;
  begin_span();
  if (++clock.spans == kMaxMemorySpans) {
    clock.spans /= 2;
    span_progress = 2 * span_progress;
  }
  if (clock.progress < clock.next_look) return false;
  clock.next_look = clock.progress + clock.progress / kLooksPerRun;
  return true;
}

void forget_finished_constructor() {
  const Clock earlier = history_clock;
  if (2 * earlier.constructor_progress <= earlier.progress || earlier.restarts == kMaxRestarts) return;
  restart_history();
  history_clock.restarts = earlier.restarts + 1;
  history_clock.behind = earlier.behind;
}

void restart_history() {
  earlier_progress += std::exchange(history_clock, {}).progress;
  clear_bytes_of(BlockKind::copied);
  forget_steps();
  forget_growth_of_sites();
  span_progress = kFirstSpanProgress;
  work_first_seen.for_each([](std::uintptr_t, std::uint64_t& progress) { progress = 0; });
  for (CountedSite& site : counted_sites()) {
    site.described = false;
    site.sent_bytes = site.least_bytes = site.bytes;
  }
}

}  // namespace memprobe::guard

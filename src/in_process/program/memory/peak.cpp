#include "in_process/program/memory/peak.h"

#include <utility>

#include "in_process/program/holders/walks.h"
#include "in_process/program/memory/copied_pages.h"
#include "in_process/program/memory/mapped_bytes.h"
#include "in_process/program/memory/moments.h"
#include "in_process/program/memory/resident.h"
#include "in_process/program/memory/roles.h"
#include "in_process/program/memory/timeline.h"
#include "in_process/program/runtime/connection.h"
#include "in_process/program/runtime/process.h"
#include "in_process/program/runtime/python_stacks.h"

namespace memprobe::guard {
namespace {

/// After a kill, the sites lack at most this much of the peak, or a hundredth of it.
constexpr std::int64_t kMostUntoldBytes = 1 << 20;

struct Holdings {
  RoleBytes bytes;
  RoleBytes blocks;
};

/// A new peak comes with nearly every allocation of a growing program, so nothing is copied then. A site saves what it
/// held when it first changes after that.
struct SiteAtPeak {
  Holdings now;
  Holdings saved;
  std::uint64_t saved_for;  ///< the number of a peak
  std::uint64_t told_hash;  ///< 0 until the supervisor knows the site
  TensorShape shape;
  std::int64_t shape_bytes;
  GraphFate graph_fate;
};

/// A moment, by the latest block that got a site.
struct Moment {
  std::atomic<std::uint32_t> python_stack;
  std::atomic<std::int64_t> nanoseconds;
};

struct Told {
  std::int64_t peak_bytes;
  std::int64_t moved_bytes;  ///< to other roles since
  std::int64_t nanoseconds;
  std::int64_t first_nanoseconds;
  std::uint64_t libraries;
  std::uint32_t walks;
};

struct PeakOfSpace {
  std::atomic<std::int64_t> bytes;
  std::atomic<std::uint64_t> number;
  Moment moment;
  std::atomic<std::int64_t> reserved_bytes;
  std::atomic<std::size_t> refused_bytes;
  std::atomic<bool> told_once;
  // `history_mutex` guards these.
  RoleBytes role_bytes;
  Told last_told;
  std::uint32_t walks;
};

constinit std::array<PeakOfSpace, kSpaces> own_peaks{};
constinit Moment latest_moment{};
/// `history_mutex` guards it.
constinit std::array<SiteAtPeak, kMaxCountedSites> sites_at_peak{};

SiteAtPeak& saved_site(const CountedSite& site) {
  SiteAtPeak& own = sites_at_peak[number_of(site)];
  if (const std::uint64_t number = own_peaks[site.space].number; std::exchange(own.saved_for, number) != number)
    own.saved = own.now;
  return own;
}

/// 0 for a site that need not be sent.
std::uint64_t news_of(const CountedSite& site) {
  const SiteAtPeak& own = sites_at_peak[number_of(site)];
  const Holdings& held = own.saved_for == own_peaks[site.space].number ? own.saved : own.now;
  std::uint64_t hash = mix(1, static_cast<std::uint64_t>(own.graph_fate));
  for (const std::int64_t bytes : held.bytes) hash = mix(hash, static_cast<std::uint64_t>(bytes));
  const bool matters = own.told_hash != 0 || held.bytes.total() != 0 || was_large_site(site);
  return !matters || own.told_hash == (hash | 1U) ? 0 : hash | 1U;
}

bool holds_bytes(const CountedSite& site, Space space) {
  return site.space == space && sites_at_peak[number_of(site)].now.bytes.total() != 0;
}

void send_refusal(const CountedSite& refused_at, Connection& connection) {
  send_site(refused_at, connection);
  for (const CountedSite& site : counted_sites()) {
    if (!holds_bytes(site, refused_at.space)) continue;
    const SiteAtPeak& own = sites_at_peak[number_of(site)];
    const PeakSiteRecord held{number_of(site), true, own.now.bytes, own.now.blocks, own.shape};
    connection.send(&held, sizeof held);
    send_site(site, connection);
  }
}

/// Other threads may raise the peak meanwhile, so the sites to send are chosen first.
void send_peak(Space space, bool ended, const CountedSite* refused_at = nullptr) {
  static constinit std::array<std::pair<const CountedSite*, std::uint64_t>, kMaxCountedSites> changed{};
  PeakOfSpace& peak = own_peaks[space];
  Told& last_told = peak.last_told;
  const std::uint64_t libraries = library_changes();
  const std::int64_t now = now_nanoseconds();
  const bool is_highest = program->peak_live[space].load().pid() == own_pid;
  PeakRecord record{
      .space = space,
      .first = last_told.first_nanoseconds == 0,
      .forked = fork_depth != 0,
      .ended = ended,
      .saw_gradients = has_seen(Role::gradients),
      .saw_activations = has_seen(Role::activations),
      .points = static_cast<std::uint32_t>(time_points(space).size()),
      .moments = is_highest ? changed_moments(space) : 0,
      .walks = peak.walks,
      .live_bytes = peak.bytes,
      .seconds = static_cast<double>(peak.moment.nanoseconds) / 1e9,
      .highest_resident_bytes = status_bytes("VmHWM:"),
      .anonymous_bytes = std::max(most_own_resident_bytes(), status_bytes("VmHWM:") - status_bytes("RssFile:")),
      .static_bytes = unaccounted_bytes(),
      .reserved_bytes = peak.reserved_bytes,
      .refusal_stands = peak.refused_bytes != 0};
  if (refused_at != nullptr) {
    const auto sites =
        std::ranges::count_if(counted_sites(), [&](const CountedSite& one) { return holds_bytes(one, space); });
    record.refusal = {peak.refused_bytes, live_bytes_in(space), static_cast<double>(now) / 1e9,
                      static_cast<std::uint32_t>(sites), walks_begun()};
  }
  for (const CountedSite& site : is_highest ? counted_sites() : std::span<CountedSite>()) {
    if (const std::uint64_t hash = site.space == space ? news_of(site) : 0) changed[record.sites++] = {&site, hash};
  }
  record.new_libraries = (record.sites != 0 || refused_at != nullptr) && libraries != last_told.libraries;
  read_rank(record.rank);
  Connection connection;
  connection.send(&record, sizeof record);
  connection.send(time_points(space).data(), time_points(space).size_bytes());
  send_python_stack(peak.moment.python_stack.load(), connection);
  for (const auto& [site, hash] : std::span(changed).first(record.sites)) {
    const SiteAtPeak& own = saved_site(*site);
    const PeakSiteRecord held{number_of(*site), own.told_hash == 0, own.saved.bytes,
                              own.saved.blocks, own.shape,          own.graph_fate};
    connection.send(&held, sizeof held);
    if (held.is_new) send_site(*site, connection);
  }
  if (is_highest) send_changed_moments(space, connection);
  if (refused_at != nullptr) send_refusal(*refused_at, connection);
  if (!(record.new_libraries ? connection.finish_and_wait() : connection.finish())) return;
  for (const auto& [site, hash] : std::span(changed).first(record.sites))
    sites_at_peak[number_of(*site)].told_hash = hash;
  peak.told_once = true;
  if (is_highest) mark_moments_as_sent(space);
  last_told = {record.live_bytes,
               0,
               now,
               record.first ? now : last_told.first_nanoseconds,
               record.new_libraries ? libraries : last_told.libraries,
               record.walks};
}

/// The curve is worth sending too, ever more rarely.
bool is_due(const PeakOfSpace& peak, std::int64_t now) {
  constexpr std::int64_t kSecond = 1'000'000'000;
  const Told& told = peak.last_told;
  return peak.walks != told.walks ||
         peak.bytes - told.peak_bytes + told.moved_bytes >= std::max(kMostUntoldBytes, told.peak_bytes / 100) ||
         now - told.nanoseconds >= std::max(kSecond, (now - told.first_nanoseconds) / 32);
}

void add_point(Space space, std::int64_t now) {
  TimePoint point{static_cast<double>(now) / 1e9, own_peaks[space].role_bytes};
  point.bytes.of(space == kHostSpace ? Role::other : Role::tensors) += live_bytes_in(space) - point.bytes.total();
  add_time_point(space, point);
}

}  // namespace

void note_live_bytes(Space space, std::int64_t bytes) {
  constexpr auto kRelaxed = std::memory_order_relaxed;
  PeakOfSpace& peak = own_peaks[space];
  if (bytes <= peak.bytes.load(kRelaxed) || !under_test || above_peak_is_ours) return;
  peak.bytes.store(bytes, kRelaxed);
  peak.number.fetch_add(1, kRelaxed);
  peak.moment.python_stack.store(latest_moment.python_stack.load(kRelaxed), kRelaxed);
  peak.moment.nanoseconds.store(latest_moment.nanoseconds.load(kRelaxed), kRelaxed);
  const ProcessBytes mine(own_pid, bytes);
  ProcessBytes highest = program->peak_live[space].load(kRelaxed);
  while (highest.bytes() < bytes && !program->peak_live[space].compare_exchange_weak(highest, mine)) {
  }
}

void note_reserved_bytes(Space space, std::int64_t bytes) {
  if (bytes > own_peaks[space].reserved_bytes) own_peaks[space].reserved_bytes = bytes;
}

void publish_live_bytes() {
  if (under_test)
    program->live_now[static_cast<unsigned>(own_pid) % program->live_now.size()].store(
        {own_pid, std::max<std::int64_t>(touched_live_bytes(), 0)}, std::memory_order_relaxed);
}

std::uint64_t peak_number(Space space) { return own_peaks[space].number.load(std::memory_order_relaxed); }

void count_in_role(const CountedSite* site, Role role, std::int64_t bytes, std::int64_t blocks) {
  if (site == nullptr || !finds_peak()) return;
  Holdings& now = saved_site(*site).now;
  now.bytes.of(role) += bytes;
  now.blocks.of(role) += blocks;
  own_peaks[site->space].role_bytes.of(role) += bytes;
}

void change_role_at_peak(const CountedSite* site, Role from, Role to, std::int64_t bytes, std::int64_t blocks) {
  if (site == nullptr) return;
  Holdings& saved = saved_site(*site).saved;
  if (saved.bytes.of(from) < bytes) return;  // it had yet another role then
  for (const auto& [role, sign] : {std::pair(from, -1), {to, 1}}) {
    saved.bytes.of(role) += sign * bytes;
    saved.blocks.of(role) += sign * blocks;
  }
  own_peaks[site->space].last_told.moved_bytes += bytes;
}

void note_shape(const CountedSite* site, const TensorShape& shape, std::int64_t bytes) {
  if (site == nullptr || bytes < sites_at_peak[number_of(*site)].shape_bytes) return;
  sites_at_peak[number_of(*site)].shape = shape;
  sites_at_peak[number_of(*site)].shape_bytes = bytes;
}

void note_graph_fate(const CountedSite* site, GraphFate fate) {
  if (site == nullptr) return;
  GraphFate& known = sites_at_peak[number_of(*site)].graph_fate;
  known = std::max(known, fate);
}

void note_allocating_stack(std::uint32_t python_stack) {
  if (python_stack != 0) latest_moment.python_stack = python_stack;  // a helper thread works for the last line
  latest_moment.nanoseconds = now_nanoseconds();
}

void tell_peak_if_due(const CountedSite& site) {
  if (!finds_peak() || in_allocator || proving) return;
  const SavedErrno saved_errno;
  const RecursionGuard guard;
  PeakOfSpace& peak = own_peaks[site.space];
  {
    const Lock lock(history_mutex());
    add_point(site.space, latest_moment.nanoseconds);
    note_moment(site, latest_moment.python_stack);
    if (live_bytes_in(site.space) >= peak.bytes - peak.bytes / 100) peak.walks = walks_begun();
    if (!is_due(peak, latest_moment.nanoseconds)) return;
  }
  ask_for_optimizer_state();
  look_at_pages();
  const Lock lock(history_mutex());
  send_peak(site.space, false);
}

bool has_told_peak(Space space) { return own_peaks[space].told_once.load(std::memory_order_relaxed); }

void note_refusal(std::size_t bytes, Space space) {
  if (!finds_peak() || in_allocator || !under_test) return;
  std::atomic<std::size_t>& refused_bytes = own_peaks[space].refused_bytes;
  if (refused_bytes == 0) walk_at_refusal(space);
  const SavedErrno saved_errno;
  const RecursionGuard guard;
  const CountedSite* site =
      find_counted_site(space == kHostSpace ? BlockKind::block : BlockKind::device_tensor, SiteStacks::both, space);
  const Lock lock(history_mutex());
  // The failures that follow, as the error is being reported, say less.
  if (refused_bytes != 0 && bytes < refused_bytes) return;
  refused_bytes = bytes;
  send_peak(space, false, site);
}

void forget_refusal(Space space) {
  if (own_peaks[space].refused_bytes.load(std::memory_order_relaxed) == 0 || in_allocator) return;
  const SavedErrno saved_errno;
  const RecursionGuard guard;
  const Lock lock(history_mutex());
  own_peaks[space].refused_bytes = 0;
  send_peak(space, false);
}

void note_peak_at_exit() {
  recount_for_peak();
  if (!in_allocator) send_finished_walk();
  if (program->peak_live[kHostSpace].load().pid() == own_pid)
    program->peak_resident = ProcessBytes(own_pid, status_bytes("VmHWM:"));
  if (!finds_peak() || in_allocator) return;
  const RecursionGuard guard;
  const PatientLock lock(history_mutex());
  for (Space space = 0; lock && space < kSpaces; ++space) {
    if (space != kHostSpace && own_peaks[space].bytes == 0) continue;
    add_point(space, now_nanoseconds());
    send_peak(space, true);
  }
}

void forget_peak_after_fork() {
  for (PeakOfSpace& peak : own_peaks) {
    peak.bytes = 0;
    peak.refused_bytes = 0;
    peak.last_told = {};
    peak.told_once = false;
    peak.walks = 0;
  }
  forget_moments_after_fork();
  forget_time_points();
  forget_roles_after_fork();
  if (!finds_peak()) return;
  latest_moment.nanoseconds = now_nanoseconds();
  for (const CountedSite& site : counted_sites()) sites_at_peak[number_of(site)].told_hash = 0;
}

}  // namespace memprobe::guard

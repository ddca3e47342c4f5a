#include "supervisor/program/peak_log.h"

#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <tuple>

#include "supervisor/process/machine.h"
#include "supervisor/program/job_processes.h"
#include "supervisor/program/program_listener.h"

namespace memprobe {
namespace {

constexpr std::size_t kMostProcessesShown = 8;
/// The others are summed up by role.
constexpr std::size_t kMostSitesShown = 200;
constexpr std::int64_t kLeastShownSiteBytes = 64 << 10;
constexpr std::int64_t kAlwaysShownSiteBytes = 1 << 20;
/// A parent takes some seconds to notice that its worker was killed, and a large process as long to end.
constexpr double kSecondsFromKillToEnd = 30;

/// By c10::ScalarType, as far as its numbers have been the same in every version.
std::string dtype_named(std::int8_t scalar_type) {
  constexpr std::array kNames{"u8",  "i8",  "i16",  "i32",  "i64", "f16", "f32",  "f64",
                              "c32", "c64", "c128", "bool", "qi8", "qu8", "qi32", "bf16"};
  return scalar_type >= 0 && scalar_type < std::ssize(kNames) ? kNames.at(static_cast<std::size_t>(scalar_type)) : "";
}

/// Sites of small blocks are estimates, and may lag behind the peak. What they do not explain is `other`, or on a GPU
/// `tensors`.
void add_the_rest(Peak& peak) {
  RoleBytes rest = peak.roles;
  for (const PeakSite& site : peak.sites) rest.of(site.role) -= site.bytes;
  std::int64_t missing = peak.live_bytes - peak.roles.total();
  for (std::size_t role = rest.size() - (peak.gpu ? 1 : 0); role-- > 0;) {
    const std::int64_t taken = std::max(missing, -peak.roles[role]);
    missing -= taken;
    peak.roles[role] += taken;
    if (rest[role] + taken > 0) peak.sites.push_back({.bytes = rest[role] + taken, .role = static_cast<Role>(role)});
  }
  std::ranges::stable_sort(peak.sites, std::greater(), &PeakSite::bytes);
}

}  // namespace

PeakLog::Told& PeakLog::begin_process(pid_t pid) {
  std::ranges::stable_sort(processes_, std::greater(), [](const Told& one) { return one.record.live_bytes; });
  std::size_t position = 0;
  std::erase_if(processes_, [&](const Told& one) {
    return position++ >= kMostProcessesShown && (one.record.ended || kill(one.pid, 0) != 0);
  });
  for (Told& earlier : processes_) earlier.record.ended = earlier.record.ended || earlier.pid == pid;  // by an exec
  const std::string cgroups = process_file(pid, "cgroup");
  return processes_.emplace_back(Told{.pid = pid,
                                      .folder = working_folder_of(pid),
                                      .cgroups = cgroups,
                                      .earlier_cgroup_kills = memory_kills_in(cgroups).value_or(0)});
}

std::optional<PeakLog::Sites> PeakLog::read_sites(std::string_view& message, std::size_t count) {
  Sites sites;
  for (PeakSiteRecord held; count != 0; --count) {
    if (!read_record(message, held)) return std::nullopt;
    const std::optional<SentSite> place = held.is_new ? read_site(message, python_stacks_) : SentSite();
    if (!place) return std::nullopt;
    sites[held.site] = {*place, held};
  }
  return sites;
}

std::optional<std::map<std::uint32_t, HighMoment>> PeakLog::read_moments(std::string_view& message, std::size_t count) {
  std::map<std::uint32_t, HighMoment> moments;
  for (MomentRecord record; count != 0; --count) {
    const std::optional<Stack> stack = read_record(message, record) ? read_python_stack(message) : std::nullopt;
    if (!stack || message.size() / sizeof(SiteLevel) < record.sites) return std::nullopt;
    HighMoment& moment = moments[record.place] = {record.live_bytes, record.walks, python_stacks_.number_of(*stack),
                                                  std::vector<SiteLevel>(record.sites)};
    for (SiteLevel& level : moment.sites) read_record(message, level);
  }
  return moments;
}

void PeakLog::note_refusal(const Told& process, const SentSite& place, Sites sites) {
  refused_ = {
      {.bytes = process.record.refusal.bytes, .place = {.pid = process.pid, .rank = text_in(process.record.rank)}},
      place,
      process};
  if (rlimit limit{}; prlimit(process.pid, RLIMIT_AS, nullptr, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY)
    refused_->refusal.address_limit_bytes = limit.rlim_cur;
  refused_->process.sites = std::move(sites);
  refused_->process.python_stack = place.python_stack;
  refused_->process.record.seconds = process.record.refusal.seconds;
  refused_->process.record.walks = process.record.refusal.walks;
}

void PeakLog::take(std::string_view message, pid_t pid) {
  PeakRecord record;
  if (!read_record(message, record) || record.points > kMaxTimePoints) return;
  std::vector<TimePoint> curve(record.points);
  if (!std::ranges::all_of(curve, [&](TimePoint& point) { return read_record(message, point); })) return;
  const std::optional<Stack> python_stack = read_python_stack(message);
  const std::optional<Sites> changed = read_sites(message, record.sites);
  const auto moments = read_moments(message, record.moments);
  const std::optional<SentSite> refused_at =
      record.refusal.bytes != 0 ? read_site(message, python_stacks_) : SentSite();
  std::optional<Sites> at_refusal = read_sites(message, record.refusal.sites);
  if (!python_stack || !changed || !moments || !refused_at || !at_refusal) return;

  const auto running =
      std::ranges::find_if(processes_, [&](const Told& one) { return one.pid == pid && !one.record.ended; });
  Told& process = record.first || running == processes_.end() ? begin_process(pid) : *running;
  if (record.new_libraries) process.map = MemoryMap(pid);
  record.anonymous_bytes = std::max(record.anonymous_bytes, process.record.anonymous_bytes);
  // It is too low if another thread allocated as it was read.
  record.static_bytes = std::max(record.static_bytes, process.record.static_bytes);
  process.record = record;
  process.curve = std::move(curve);
  process.python_stack = python_stacks_.number_of(*python_stack);
  for (const auto& [number, site] : *changed) process.sites.try_emplace(number, site).first->second.held = site.held;
  for (const auto& [place, moment] : *moments) process.moments[place] = moment;
  if (record.refusal.bytes != 0) {
    note_refusal(process, *refused_at, std::move(*at_refusal));
  } else if (refused_ && refused_->process.pid == pid && !record.refusal_stands && !record.forked) {
    // A worker goes on to its next batch, while its parent dies of the error.
    refused_->refusal.was_overcome = true;
  }
}

void PeakLog::take(const Walk& walk, pid_t pid) {
  for (Told& process : processes_) {
    if (process.pid != pid || process.record.ended) continue;
    process.holdings.add(walk);
    process.walked_bytes = std::max(process.walked_bytes, walk.live_bytes);
  }
  if (refused_ && refused_->process.pid == pid && walk.number <= refused_->process.record.walks)
    refused_->process.holdings.add(walk);
}

void PeakLog::watch_for_kills() {
  const std::optional<std::uint64_t> kills = memory_kills();
  if (kills_ && kills > kills_) last_kill_ = Clock::now();
  kills_ = kills;
}

/// The machine's count tells when, and the cgroup's whether it was not another's process.
bool PeakLog::was_killed_for_memory(const Told& process) const {
  if (process.record.ended || kill(process.pid, 0) == 0 || !last_kill_ ||
      seconds_since(*last_kill_) > kSecondsFromKillToEnd)
    return false;
  return memory_kills_in(process.cgroups).value_or(UINT64_MAX) > process.earlier_cgroup_kills;
}

double PeakLog::since_start(double monotonic_seconds) const {
  return std::max(monotonic_seconds - std::chrono::duration<double>(started_.time_since_epoch()).count(), 0.0);
}

Stack PeakLog::native_stack(const SentSite& site, const Told& process) {
  Stack stack = process.map ? symbolizer_.name(site.record.stack.taken(), *process.map) : Stack();
  cut_at_interpreter(stack);
  return stack;
}

/// One for each Python stack and role, with the native stack and the shape of its largest part.
std::vector<PeakSite> PeakLog::sites_of(const Told& process, bool with_native) {
  struct Group {
    PeakSite sum;
    const Site* largest = nullptr;
    Holdings holdings;
  };
  std::map<std::tuple<std::uint32_t, std::uint32_t, Role>, Group> by_place;
  for (const auto& [number, site] : process.sites) {
    for (std::size_t i = 0; i < site.held.bytes.size(); ++i) {
      if (site.held.bytes[i] <= 0) continue;
      const auto role = static_cast<Role>(i);
      Group& group = by_place[{site.place.python_stack, site.place.python_stack == 0 ? number : 0, role}];
      group.sum = {group.sum.bytes + site.held.bytes[i], group.sum.blocks + site.held.blocks[i], role};
      if (group.largest == nullptr || site.held.bytes[i] > group.largest->held.bytes[i]) group.largest = &site;
      if (const SiteHoldings* known = process.holdings.of(number, process.record.walks))
        std::ranges::copy(known->in_role(role).scaled_to(site.held.bytes[i]), std::back_inserter(group.holdings));
    }
  }
  std::vector<Group> groups;
  groups.reserve(by_place.size());
  for (auto& [place, group] : by_place) groups.push_back(std::move(group));
  std::ranges::stable_sort(groups, std::greater(), [](const Group& one) { return one.sum.bytes; });
  std::vector<PeakSite> sites;
  for (auto& [site, largest, holdings] : groups) {
    if (site.bytes < (sites.size() < kMostSitesShown ? kLeastShownSiteBytes : kAlwaysShownSiteBytes)) break;
    site.python_stack = sources_.with_source(python_stacks_.stack_of(largest->place.python_stack), process.folder);
    if (with_native) site.stack = native_stack(largest->place, process);
    site.holder = holder_of(holdings);
    // A library's own block may well belong to a Python object, by ways that a walk cannot follow.
    if (site.role == Role::other && site.holder && site.holder->kind == HoldingKind::native) site.holder.reset();
    const TensorShape& shape = largest->held.shape;
    site.dtype = dtype_named(shape.scalar_type);
    if (!site.dtype.empty())
      site.shape.assign(shape.sizes.begin(),
                        shape.sizes.begin() + std::min<std::size_t>(shape.rank, shape.sizes.size()));
    sites.push_back(std::move(site));
  }
  return sites;
}

Peak PeakLog::moment_of(const Told& process, std::int64_t live_bytes, bool with_native) {
  Peak peak{.live_bytes = live_bytes,
            .seconds = since_start(process.record.seconds),
            .python_stack = sources_.with_source(python_stacks_.stack_of(process.python_stack), process.folder),
            .sites = sites_of(process, with_native)};
  if (space_ != kHostSpace) peak.gpu = space_ - 1;
  peak.reserved_bytes = process.record.reserved_bytes;
  for (const auto& [number, site] : process.sites)
    std::ranges::transform(peak.roles, site.held.bytes, peak.roles.begin(), std::plus());
  add_the_rest(peak);
  return peak;
}

/// Ranks run the same code, as do a process's workers, so a change lowers all of their peaks.
std::vector<Saving> PeakLog::savings_of(const Told& process, std::int64_t live_bytes, const ProgramReport& report) {
  PeakEvidence evidence{.peak = {live_bytes, process.record.walks, process.python_stack},
                        .python_stack_of = [&](std::uint32_t number) { return python_stacks_.stack_of(number); },
                        .ended_well = !report.partial && report.wait_status == 0 && process.record.ended};
  for (const auto& [number, site] : process.sites) {
    evidence.sites[number] = {site.place.python_stack, site.held.graph_fate};
    if (site.held.bytes.total() > 0)
      evidence.peak.sites.push_back({number, static_cast<std::uint32_t>(site.held.bytes.total() / 1024)});
  }
  for (const auto& [place, moment] : process.moments) evidence.other_moments.push_back(moment);
  for (const Told& other : processes_) {
    if ((other.pid == report.pid) != (process.pid == report.pid) || other.record.forked != process.record.forked)
      evidence.floor_bytes = std::max(evidence.floor_bytes, other.record.live_bytes);
  }
  std::vector<Saving> savings = savings_in(evidence, process.holdings);
  for (Saving& saving : savings) saving.python_stack = sources_.with_source(saving.python_stack, process.folder);
  return savings;
}

void PeakLog::add_device_to(ProgramReport& report, ProcessBytes peak_live) {
  if (processes_.empty()) return;
  ProgramReport own{.partial = report.partial, .pid = report.pid, .wait_status = report.wait_status};
  own.peak_live = peak_live;
  add_to(own);
  if (!own.peak) return;
  own.peak->static_bytes = own.peak->allocator_bytes = own.peak->limit_bytes = 0;
  report.late_walks += own.late_walks;
  report.device_peaks.push_back({std::move(*own.peak), std::move(own.refusal)});
}

void PeakLog::add_to(ProgramReport& report) {
  if (processes_.empty()) return;
  watch_for_kills();
  if (report.partial) {  // the sites of a later peak are on their way
    const Told& told = *std::ranges::max_element(processes_, {}, [](const Told& one) { return one.record.live_bytes; });
    report.peak_live = {told.pid, told.record.live_bytes};
  }
  // A killed process had no time to tell of its last bytes.
  const auto live_bytes = [&](const Told& one) {
    const bool has_record = one.pid == report.peak_live.pid() && !one.record.ended;
    return has_record ? std::max(report.peak_live.bytes(), one.record.live_bytes) : one.record.live_bytes;
  };
  std::ranges::stable_sort(processes_, std::greater(), live_bytes);
  const Told& highest = processes_[0];
  Peak& peak =
      report.peak.emplace(moment_of(highest, std::max(live_bytes(highest), report.peak_live.bytes()), !report.partial));
  peak.savings = savings_of(highest, peak.live_bytes, report);
  // Walks come at least with each quarter that the peak rises.
  if (highest.record.walks != 0 && 3 * highest.walked_bytes < 2 * peak.live_bytes) ++report.late_walks;
  peak.static_bytes = highest.record.static_bytes;
  peak.limit_bytes = static_cast<std::int64_t>(memory_limit_bytes(highest.cgroups));
  peak.allocator_bytes = highest.record.anonymous_bytes - peak.live_bytes - peak.static_bytes;
  for (const Told& process : processes_) {
    if (was_killed_for_memory(process)) report.killed_for_memory = process.pid;
    if (peak.processes.size() == kMostProcessesShown) continue;
    const std::string rank = text_in(process.record.rank);
    ProcessPeak& own = peak.processes.emplace_back(
        ProcessPeak{process.pid, rank, name_of_process(process.pid, process.record.forked, rank, report.pid),
                    live_bytes(process), process.record.highest_resident_bytes, process.curve});
    for (TimePoint& point : own.curve) point.seconds = since_start(point.seconds);
  }
  report.missed_activations = highest.record.saw_gradients && !highest.record.saw_activations;
  if (!refused_) return;
  report.refusal = refused_->refusal;
  const Told& refused = refused_->process;
  report.refusal->moment = moment_of(refused, refused.record.refusal.live_bytes, !report.partial);
  report.refusal->moment.processes = {
      {refused.pid, report.refusal->place.rank,
       name_of_process(refused.pid, refused.record.forked, report.refusal->place.rank, report.pid)}};
  report.refusal->place.python_stack = report.refusal->moment.python_stack;
  if (!report.partial) report.refusal->stack = native_stack(refused_->place, refused);
}

}  // namespace memprobe

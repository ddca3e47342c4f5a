#include "supervisor/program/counts/peak_log.h"

#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <tuple>

#include "supervisor/process/machine.h"
#include "supervisor/program/counts/resident_account.h"
#include "supervisor/program/job_processes.h"
#include "supervisor/program/program_listener.h"
#include "supervisor/verdict/holders/heap_rows.h"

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

PeakLog::Sent& PeakLog::begin_process(const ProcessPointer& counted) {
  std::ranges::stable_sort(processes_, std::greater(), [](const Sent& one) { return one.record.live_bytes; });
  std::size_t position = 0;
  std::erase_if(processes_, [&](const Sent& one) {
    return position++ >= kMostProcessesShown && (one.record.ended || kill(one.counted->pid, 0) != 0);
  });
  for (Sent& earlier : processes_)
    earlier.record.ended = earlier.record.ended || earlier.counted->pid == counted->pid;  // by an exec
  const std::string cgroups = process_file(counted->pid, "cgroup");
  return processes_.emplace_back(
      Sent{.counted = counted, .cgroups = cgroups, .earlier_cgroup_kills = memory_kills_in(cgroups).value_or(0)});
}

const PeakLog::Sent* PeakLog::sent_by(const CountedProcess& counted) const {
  const auto found = std::ranges::find(processes_, &counted, [](const Sent& one) { return one.counted.get(); });
  return found != processes_.end() ? &*found : nullptr;
}

void PeakLog::note_refusal(const Sent& process, const std::vector<PeakSiteRecord>& sites) {
  const CountedProcess& counted = *process.counted;
  const RefusalRecord& record = process.record.refusal;
  refused_ = {
      {.bytes = record.bytes, .place = {.pid = counted.pid, .rank = counted.rank()}},
      {.counted = process.counted, .record = process.record, .python_stack = counted.site(record.site).python_stack}};
  for (const auto& [resource, option] : {std::pair(RLIMIT_AS, "-v"), {RLIMIT_DATA, "-d"}}) {
    if (rlimit limit{}; prlimit(counted.pid, resource, nullptr, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY)
      refused_->refusal.ulimits[option] = limit.rlim_cur;
  }
  for (const PeakSiteRecord& site : sites) refused_->process.sites[site.site] = site;
  refused_->process.record.seconds = record.seconds;
  refused_->process.record.pauses = record.pauses;
}

void PeakLog::take(PeakPart part, const ProcessPointer& counted) {
  PeakRecord& record = part.record;
  const auto known = std::ranges::find(processes_, counted, &Sent::counted);
  Sent& process = known != processes_.end() ? *known : begin_process(counted);
  if (record.static_bytes == 0) record.static_bytes = process.record.static_bytes;
  record.pauses = std::max(record.pauses, process.record.pauses);
  process.record = record;
  process.curve = std::move(part.curve);
  process.python_stack = python_stacks_.number_of(part.python_stack);
  process.resident = std::move(part.resident);
  for (const PeakSiteRecord& site : part.changed) {
    process.sites[site.site] = site;
    if (site.graph_fate == GraphFate::ran) counted->stacks_that_ran.insert(counted->site(site.site).python_stack);
  }
  for (SentMoment& moment : part.moments)
    process.moments[moment.record.place] = {moment.record.live_bytes, moment.record.pauses,
                                            python_stacks_.number_of(moment.python_stack), std::move(moment.sites)};
  if (record.refusal.bytes != 0) {
    note_refusal(process, part.at_refusal);
  } else if (refused_ && refused_->process.counted == counted && !record.refusal_stands && !counted->latest.forked) {
    // A worker goes on to its next batch, while its parent dies of the error.
    refused_->refusal.was_overcome = true;
  }
}

/// A fork begins with all of its parent's bytes, so a few more do not make the peak its own.
double PeakLog::rank_of(const Sent& process, std::int64_t live_bytes) {
  constexpr double kWeightOfFork = 0.995;
  return static_cast<double>(live_bytes) * (process.counted->latest.forked ? kWeightOfFork : 1);
}

std::int64_t PeakLog::peak_bytes_if_highest(const CountedProcess& counted) const {
  const Sent* own = sent_by(counted);
  const auto is_higher = [&](const Sent& other) {
    return rank_of(other, other.record.live_bytes) > rank_of(*own, own->record.live_bytes);
  };
  return own == nullptr || std::ranges::any_of(processes_, is_higher) ? 0 : own->record.live_bytes;
}

SiteBytes PeakLog::sites_at_peak(const CountedProcess& counted) const {
  SiteBytes sites;
  const Sent* own = sent_by(counted);
  if (own == nullptr) return sites;
  for (const auto& [number, site] : own->sites) {
    if (site.bytes.total() >= kLeastShownSiteBytes) sites[number] = site.bytes.total();
  }
  return sites;
}

bool PeakLog::saw_gradients(const CountedProcess& counted) const {
  return sent_by(counted) != nullptr && sent_by(counted)->record.saw_gradients;
}

std::int64_t PeakLog::latest_bytes(const CountedProcess& counted) const {
  const Sent* own = sent_by(counted);
  return own == nullptr || own->curve.empty() ? 0 : own->curve.back().bytes.total();
}

void PeakLog::count_next_look_for_peak(const CountedProcess& counted) {
  for (Sent& process : processes_)
    process.record.pauses = process.counted.get() == &counted ? counted.pauses + 1 : process.record.pauses;
}

void PeakLog::watch_for_kills() {
  const std::optional<std::uint64_t> kills = memory_kills();
  if (kills_ && kills > kills_) last_kill_ = Clock::now();
  kills_ = kills;
}

/// The machine's count tells when, and the cgroup's whether it was not another's process.
bool PeakLog::was_killed_for_memory(const Sent& process) const {
  if (process.record.ended || kill(process.counted->pid, 0) == 0 || !last_kill_ ||
      seconds_since(*last_kill_) > kSecondsFromKillToEnd)
    return false;
  return memory_kills_in(process.cgroups).value_or(UINT64_MAX) > process.earlier_cgroup_kills;
}

double PeakLog::since_start(double monotonic_seconds) const {
  return std::max(monotonic_seconds - std::chrono::duration<double>(started_.time_since_epoch()).count(), 0.0);
}

Stack PeakLog::native_stack(std::uint32_t site, const Sent& process) {
  Stack stack = symbolizer_.name(process.counted->site(site).record.stack.taken(), *process.counted->map);
  cut_at_interpreter(stack);
  return stack;
}

/// One for each Python stack and role, with the native stack and the shape of its largest part.
std::vector<PeakSite> PeakLog::sites_of(const Sent& process, bool with_native) {
  struct Group {
    PeakSite sum;
    const PeakSiteRecord* largest = nullptr;
    Holdings holdings;
  };
  CountedProcess& counted = *process.counted;
  std::map<std::tuple<std::uint32_t, std::uint32_t, Role>, Group> by_place;
  for (const auto& [number, site] : process.sites) {
    for (std::size_t i = 0; i < site.bytes.size(); ++i) {
      if (site.bytes[i] <= 0) continue;
      const auto role = static_cast<Role>(i);
      const std::uint32_t python_stack = counted.site(number).python_stack;
      Group& group = by_place[{python_stack, python_stack == 0 ? number : 0, role}];
      group.sum = {.bytes = group.sum.bytes + site.bytes[i],
                   .blocks = group.sum.blocks + site.blocks[i],
                   .role = role,
                   .is_sampled = group.sum.is_sampled || site.is_sampled};
      if (group.largest == nullptr || site.bytes[i] > group.largest->bytes[i]) group.largest = &site;
      if (const SiteHoldings* known = counted.peaks[space_].holdings.of(number, process.record.pauses))
        std::ranges::copy(known->in_role(role).scaled_to(site.bytes[i]), std::back_inserter(group.holdings));
    }
  }
  std::vector<Group> groups;
  groups.reserve(by_place.size());
  for (auto& [place, group] : by_place) groups.push_back(std::move(group));
  std::ranges::stable_sort(groups, std::greater(), [](const Group& one) { return one.sum.bytes; });
  std::vector<PeakSite> sites;
  for (auto& [site, largest, holdings] : groups) {
    if (site.bytes < (sites.size() < kMostSitesShown ? kLeastShownSiteBytes : kAlwaysShownSiteBytes)) break;
    site.python_stack = sources_.with_source(python_stacks_.stack_of(counted.site(largest->site).python_stack),
                                             process.counted->folder);
    if (with_native) site.stack = native_stack(largest->site, process);
    site.holder = holder_of_all(holdings, site.bytes);
    // A library's own block may well belong to a Python object, by ways that a walk cannot follow.
    if (site.role == Role::other && site.holder && site.holder->kind == HoldingKind::native) site.holder.reset();
    const TensorShape& shape = largest->shape;
    site.dtype = dtype_named(shape.scalar_type);
    if (!site.dtype.empty())
      site.shape.assign(shape.sizes.begin(),
                        shape.sizes.begin() + std::min<std::size_t>(shape.rank, shape.sizes.size()));
    sites.push_back(std::move(site));
  }
  return sites;
}

Peak PeakLog::moment_of(const Sent& process, std::int64_t live_bytes, bool with_native) {
  Peak peak{
      .live_bytes = live_bytes,
      .seconds = since_start(process.record.seconds),
      .python_stack = sources_.with_source(python_stacks_.stack_of(process.python_stack), process.counted->folder),
      .sites = sites_of(process, with_native)};
  if (space_ != kHostSpace) peak.gpu = space_ - 1;
  peak.reserved_bytes = process.record.reserved_bytes;
  for (const auto& [number, site] : process.sites)
    std::ranges::transform(peak.roles, site.bytes, peak.roles.begin(), std::plus());
  add_the_rest(peak);
  return peak;
}

/// The kernel was asked within a hundredth of the peak, unless the process was killed first.
void PeakLog::add_resident_size(const Sent& process, Peak& peak) {
  constexpr std::int64_t kLeastOtherRiseBytes = 32 << 20;
  constexpr double kLeastShareOfOtherRise = 0.05;
  auto [at_peak, highest] = process.resident;
  if (at_peak.record.own_bytes == 0) return;
  at_peak.record.own_bytes += peak.live_bytes - std::exchange(at_peak.record.live_bytes, peak.live_bytes);
  peak.account = account_of(at_peak, process.record.static_bytes);
  const std::int64_t rise = highest.record.weight() - at_peak.record.weight();
  if (rise < std::max(kLeastOtherRiseBytes, scaled(at_peak.record.weight(), kLeastShareOfOtherRise))) return;
  peak.resident_peak = {since_start(highest.record.seconds), highest.record.live_bytes,
                        sources_.with_source(highest.python_stack, process.counted->folder),
                        account_of(highest, process.record.static_bytes)};
}

/// Ranks run the same code, as do a process's workers, so a change lowers all of their peaks.
std::vector<Saving> PeakLog::savings_of(const Sent& process, std::int64_t live_bytes, const ProgramReport& report) {
  PeakEvidence evidence{.peak = {live_bytes, process.record.pauses, process.python_stack},
                        .stacks_that_ran = process.counted->stacks_that_ran,
                        .python_stack_of = [&](std::uint32_t number) { return python_stacks_.stack_of(number); },
                        .ended_well = !report.partial && report.wait_status == 0 && process.record.ended};
  for (const auto& [number, site] : process.sites) {
    evidence.sites[number] = {process.counted->site(number).python_stack, site.graph_fate};
    if (site.bytes.total() > 0)
      evidence.peak.sites.push_back({number, static_cast<std::uint32_t>(site.bytes.total() / 1024)});
  }
  for (const auto& [place, moment] : process.moments) evidence.other_moments.push_back(moment);
  for (const Sent& other : processes_) {
    if ((other.counted->pid == report.pid) != (process.counted->pid == report.pid) ||
        other.counted->latest.forked != process.counted->latest.forked)
      evidence.floor_bytes = std::max(evidence.floor_bytes, other.record.live_bytes);
  }
  const HoldingHistory& holdings = process.counted->peaks[space_].holdings;
  variables_.judge(holdings.variables());
  for (const std::uint32_t number : holdings.variables()) {
    if (const IdleVariable* idle = variables_.idle(number)) evidence.idle_variables[number] = *idle;
  }
  std::vector<Saving> savings = savings_in(evidence, holdings);
  for (Saving& saving : savings)
    saving.python_stack = sources_.with_source(saving.python_stack, process.counted->folder);
  return savings;
}

void PeakLog::add_device_to(ProgramReport& report, ProcessBytes peak_live) {
  if (processes_.empty()) return;
  ProgramReport own{.partial = report.partial, .pid = report.pid, .wait_status = report.wait_status};
  own.peak_live = peak_live;
  add_to(own);
  if (!own.peak) return;
  own.peak->limit_bytes = 0;
  report.device_peaks.push_back({std::move(*own.peak), std::move(own.refusal)});
}

void PeakLog::add_to(ProgramReport& report) {
  if (processes_.empty()) return;
  watch_for_kills();
  if (report.partial) {  // the sites of a later peak are on their way
    const Sent& sent = *std::ranges::max_element(processes_, {}, [](const Sent& one) { return one.record.live_bytes; });
    report.peak_live = {sent.counted->pid, sent.record.live_bytes};
  }
  // A killed process had no time to tell of its last bytes.
  const auto live_bytes = [&](const Sent& one) {
    const bool has_record = one.counted->pid == report.peak_live.pid() && !one.record.ended;
    return has_record ? std::max(report.peak_live.bytes(), one.record.live_bytes) : one.record.live_bytes;
  };
  std::ranges::stable_sort(processes_, std::greater(), [&](const Sent& one) { return rank_of(one, live_bytes(one)); });
  const Sent& highest = processes_[0];
  Peak& peak =
      report.peak.emplace(moment_of(highest, std::max(live_bytes(highest), report.peak_live.bytes()), !report.partial));
  peak.savings = savings_of(highest, peak.live_bytes, report);
  if (space_ == kHostSpace) add_resident_size(highest, peak);
  if (const std::optional<Heap>& heap = highest.counted->heap_at_end) {
    const std::string device = peak.gpu ? "cuda:" + std::to_string(*peak.gpu) : "cpu";
    peak.held_at_end = listed_holders(heap->holders);
    std::erase_if(*peak.held_at_end,
                  [&](const HeapHolder& one) { return one.device != device || one.sort == HolderSort::small_ones; });
  }
  peak.limit_bytes = static_cast<std::int64_t>(memory_limit_bytes(highest.cgroups));
  for (const Sent& process : processes_) {
    if (was_killed_for_memory(process)) report.killed_for_memory = process.counted->pid;
    if (peak.processes.size() == kMostProcessesShown) continue;
    const CountedProcess& counted = *process.counted;
    ProcessPeak& own = peak.processes.emplace_back(ProcessPeak{
        counted.pid, counted.rank(), name_of_process(counted.pid, counted.latest.forked, counted.rank(), report.pid),
        live_bytes(process), process.record.highest_resident_bytes, process.curve});
    for (TimePoint& point : own.curve) point.seconds = since_start(point.seconds);
  }
  report.missed_activations = highest.record.saw_gradients && !highest.record.saw_activations;
  if (!refused_) return;
  report.refusal = refused_->refusal;
  const Sent& refused = refused_->process;
  report.refusal->moment = moment_of(refused, refused.record.refusal.live_bytes, !report.partial);
  report.refusal->moment.processes = {
      {refused.counted->pid, report.refusal->place.rank,
       name_of_process(refused.counted->pid, refused.counted->latest.forked, report.refusal->place.rank, report.pid)}};
  report.refusal->place.python_stack = report.refusal->moment.python_stack;
  if (!report.partial) report.refusal->stack = native_stack(refused.record.refusal.site, refused);
}

}  // namespace memprobe

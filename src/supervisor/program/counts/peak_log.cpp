#include "supervisor/program/counts/peak_log.h"

#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <tuple>

#include "supervisor/process/machine.h"
#include "supervisor/program/counts/peak_sites.h"
#include "supervisor/program/counts/resident_account.h"
#include "supervisor/program/job_processes.h"
#include "supervisor/program/program_listener.h"
#include "supervisor/verdict/holders/heap_rows.h"
#include "supervisor/verdict/layers/tradeoffs.h"

namespace memprobe {
namespace {

constexpr std::size_t kMostProcessesShown = 8;
/// A parent takes some seconds to notice that its worker was killed, and a large process as long to end.
constexpr double kSecondsFromKillToEnd = 30;

/// That of the nearest point, unless no backward pass follows, as in a last evaluation.
std::uint32_t step_at(const std::vector<TimePoint>& curve, double seconds) {
  if (curve.empty()) return 0;
  const std::uint32_t step =
      std::ranges::min_element(curve, {}, [&](const TimePoint& one) { return std::abs(one.seconds - seconds); })->step;
  const auto shows_training = [&](const TimePoint& one) {
    return one.step > step || (one.step == step && (one.phase == Phase::backward || one.phase == Phase::optimizer));
  };
  return std::ranges::any_of(curve, shows_training) ? step : 0;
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
  for (const PeakSiteRecord& site : sites) refused_->process.sites[{site.site, site.part}] = site;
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
    process.sites[{site.site, site.part}] = site;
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
  const Sent* own = sent_by(counted);
  SiteBytes sites = own != nullptr ? own->bytes_by_site() : SiteBytes();
  std::erase_if(sites, [](const auto& entry) { return entry.second < kLeastShownSiteBytes; });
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

std::vector<PeakSiteRecord> PeakLog::Sent::parts() const {
  std::vector<PeakSiteRecord> all;
  all.reserve(sites.size());
  for (const auto& [numbers, part] : sites) all.push_back(part);
  return all;
}

SiteBytes PeakLog::Sent::bytes_by_site() const {
  SiteBytes bytes;
  for (const auto& [numbers, part] : sites) bytes[part.site] += part.bytes.total();
  return bytes;
}

Peak PeakLog::moment_of(const Sent& process, std::int64_t live_bytes, bool with_native) {
  Peak peak{.live_bytes = live_bytes,
            .seconds = since_start(process.record.seconds),
            .python_stack = python_stacks_.with_source(process.python_stack, process.counted->folder),
            .reserved_bytes = process.record.reserved_bytes,
            .step = step_at(process.curve, process.record.seconds)};
  if (space_ != kHostSpace) peak.gpu = device_;
  add_sites({*process.counted, process.parts(), process.counted->peaks[space_].holdings, process.record.pauses,
             [&](std::uint32_t site) { return with_native ? native_stack(site, process) : Stack(); }},
            python_stacks_, peak);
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
                        python_stacks_.sources.with_source(highest.python_stack, process.counted->folder),
                        account_of(highest, process.record.static_bytes)};
}

/// Ranks run the same code, as do a process's workers, so a change lowers all of their peaks.
void PeakLog::add_advice(const Sent& process, const ProgramReport& report, Peak& peak) {
  PeakEvidence evidence{.peak = {peak.live_bytes, process.record.pauses, process.python_stack},
                        .stacks_that_ran = process.counted->stacks_that_ran,
                        .python_stack_of =
                            [&](std::uint32_t number) {
                              Stack stack = python_stacks_.stack_of(number);
                              std::erase_if(stack, [](const Frame& one) {
                                return one.is_compiled;
                              });  // no change can be made there alone
                              return stack;
                            },
                        .ended_well = !report.partial && report.wait_status == 0 && process.record.ended};
  for (const auto& [numbers, part] : process.sites) {
    SiteFacts& facts = evidence.sites[part.site];
    facts = {process.counted->site(part.site).python_stack, std::max(facts.graph_fate, part.graph_fate)};
  }
  for (const auto& [number, bytes] : process.bytes_by_site()) {
    if (bytes > 0) evidence.peak.sites.push_back({number, static_cast<std::uint32_t>(bytes / 1024)});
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
  const fs::path& folder = process.counted->folder;
  peak.savings = savings_in(evidence, holdings);
  for (Saving& saving : peak.savings)
    saving.python_stack = python_stacks_.sources.with_source(saving.python_stack, folder);
  evidence.python_stack_of = [&](std::uint32_t number) { return python_stacks_.with_source(number, folder); };
  peak.tradeoffs = tradeoffs_in({evidence, process.parts(), process.counted->models, holdings, peak.gpu.has_value()});
}

void PeakLog::add_device_to(ProgramReport& report, ProcessBytes peak_live) {
  if (processes_.empty() || space_ >= report.counted_devices.size()) return;
  device_ = report.counted_devices[space_];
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
  add_advice(highest, report, peak);
  if (space_ == kHostSpace) add_resident_size(highest, peak);
  if (const std::optional<Heap>& heap = highest.counted->heap_at_end) {
    const std::string device = peak.gpu.value_or("cpu");
    peak.held_at_end = listed_holders(heap->holders);
    std::erase_if(*peak.held_at_end,
                  [&](const HeapHolder& one) { return one.device != device || one.sort == HolderSort::small_ones; });
  }
  peak.limit_bytes = static_cast<std::int64_t>(memory_limit_bytes(highest.cgroups));
  for (const Sent& process : processes_) {
    if (was_killed_for_memory(process)) report.killed_for_memory = process.counted->pid;
    report.prefetch_factor = std::max(report.prefetch_factor, process.counted->models.prefetch_factor);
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

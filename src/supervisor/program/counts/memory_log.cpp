#include "supervisor/program/counts/memory_log.h"

#include <algorithm>
#include <cmath>
#include <csignal>
#include <fstream>
#include <numeric>
#include <tuple>
#include <utility>

#include "supervisor/process/process_watch.h"
#include "supervisor/program/job_processes.h"
#include "supervisor/program/program_listener.h"
#include "supervisor/verdict/frames.h"
#include "supervisor/verdict/growth/saved_history.h"
#include "supervisor/verdict/holders/doubts.h"

namespace memprobe {
namespace {

/// A job starts new DataLoader workers in each epoch, and they are all alike.
constexpr std::size_t kMaxEndedProcesses = 32;
/// Naming a site means reading LibTorch's symbols, which takes a while.
constexpr std::int64_t kLeastNamedCacheBytes = 1 << 20;
constexpr std::int64_t kLeastNamedRiseBytes = 64 << 10;
constexpr std::int64_t kLeastNamedGarbageBytes = 16 << 20;
constexpr double kLeastShareOfGains = 0.25;
constexpr double kShareOfFreedRise = 0.8;
constexpr std::size_t kMostJudgedPids = 4096;

Words cache_settings_of(pid_t pid) {
  Words environment = split(process_file(pid, "environ"), '\0');
  std::erase_if(environment, [](const std::string& entry) { return !is_cache_setting(entry); });
  return environment;
}

bool used_gpu(const MemoryHistory& history) {
  return std::ranges::any_of(
      history.spans, [](const MemorySpan& span) { return span.least_device_bytes + span.allocated_device_bytes != 0; });
}

bool is_worth_naming(const MemoryTrend& trend, std::int64_t tolerance_bytes) {
  return trend.fragmented || trend.live.value_or(Rise{}).bytes > std::min(kLeastNamedRiseBytes, tolerance_bytes);
}

double seconds_of(const MemoryHistory& history) {
  return history.spans.empty() ? 0 : history.spans.back().seconds - history.spans[0].seconds;
}

bool makes_gradients(const MemoryHistory& history, const GrowthBasis& basis) {
  const auto gradients_at = [&](double seconds) {
    const auto span = std::ranges::lower_bound(history.spans, seconds, {}, &MemorySpan::seconds);
    return (span != history.spans.end() ? *span : history.spans.back()).gradients_so_far;
  };
  return gradients_at(basis.to_seconds) > gradients_at(std::midpoint(basis.from_seconds, basis.to_seconds));
}

bool mentions_bounded_cache(const ProcessMemory& memory) {
  return std::ranges::any_of(
      std::array{&memory.growing, &memory.kept_late, &memory.climbing, &memory.cached}, [](const auto* sites) {
        return std::ranges::any_of(*sites, [](const SiteShare& site) { return fills_bounded_cache(site.stack); });
      });
}

}  // namespace

void MemoryLog::take(const SpanPart& part, const ProcessPointer& process) {
  const pid_t pid = process->pid;
  MemorySpan span = part.record.span;
  if (part.record.first) {
    if (running(*process) != nullptr) running_.erase(pid);
    std::erase_if(running_, [&](const auto& entry) {
      const bool ended = entry.first == pid || (kill(entry.first, 0) != 0 && errno == ESRCH);
      if (ended) conclude(entry.first, entry.second, ended_);
      return ended;
    });
    running_.emplace(pid,
                     Running{process, {}, process->latest.forked ? span.resident_bytes : 0, cache_settings_of(pid)});
    process->looked_at_growth.clear();
    if (folder_.empty()) folder_ = process->folder;
  }
  if (running(*process) == nullptr) return;
  Running& own = running_.at(pid);
  for (const SiteChange& change : part.changes) {
    const auto [entry, is_new] = own.history.sites.try_emplace(change.site);
    if (is_new) {
      const SentSite site = process->site(change.site);
      entry->second = {site.record.kind, site.record.stack, site.python_stack, site.record.block_bytes};
    }
    entry->second.latest_bytes += change.bytes;
  }
  span.seconds -= started_seconds_;
  own.history.add(span);
  own.progress_ever = part.record.progress_ever;
}

void MemoryLog::take(const GainsPart& part, const ProcessPointer& process) {
  SiteBytes& gains = (gains_[process->pid] = {process, {}}).second;
  for (const SiteGain& site : part.sites) gains[site.site] = site.bytes;
  if (running(*process) != nullptr) {
    MemoryHistory& history = running_.at(process->pid).history;
    history.gains = part.sites;
    history.gains_seconds = part.record.seconds - started_seconds_;
  }
  if (gains_.size() > kMaxEndedProcesses)
    gains_.erase(std::ranges::min_element(gains_, {}, [](const auto& entry) { return total_of(entry.second.second); }));
}

const MemoryLog::Running* MemoryLog::running(const CountedProcess& process) const {
  const auto found = running_.find(process.pid);
  return found != running_.end() && found->second.counted.get() == &process ? &found->second : nullptr;
}

SiteBytes MemoryLog::sites_growing_so_far(const CountedProcess& process) const {
  const Running* own = running(process);
  return own != nullptr ? memprobe::sites_growing_so_far(own->history) : SiteBytes();
}

SiteBytes MemoryLog::sites_to_be_named(const CountedProcess& process) const {
  SiteBytes sites;
  const Running* own = running(process);
  for (const bool on_gpu : {false, true}) {
    if (own == nullptr || (on_gpu && !used_gpu(own->history))) break;
    MemoryTrend trend = trend_of(own->history.part(on_gpu), tolerance_bytes_);
    if (is_worth_naming(trend, tolerance_bytes_)) sites.merge(trend.growing);
    sites.merge(trend.climbing);
    sites.merge(trend.kept_late);
  }
  return sites;
}

/// Such a block is as old as the shortest rise that a rule takes.
std::uint64_t MemoryLog::progress_of_old_blocks(const CountedProcess& process) const {
  const Running* own = running(process);
  return own == nullptr
             ? 0
             : own->progress_ever - std::min(own->progress_ever, kSpansPerCheckpoint * own->history.span_progress);
}

std::uint64_t MemoryLog::progress_of_last_third(const CountedProcess& process) const {
  const Running* own = running(process);
  return own == nullptr ? 0
                        : own->progress_ever -
                              std::min(own->progress_ever, own->history.spans.size() * own->history.span_progress / 3);
}

/// For the tests of the judge.
void MemoryLog::save_history(const Running& process) const {
  const std::string folder = environment_variable("MEMPROBE_SAVE_HISTORIES");
  if (folder.empty()) return;
  SavedHistory saved{process.history};
  for (const auto& [id, site] : process.history.sites) {
    const Stack stack = python_stacks_.with_source(site.python_stack, process.counted->folder);
    if (const auto own = std::ranges::find_if(stack, is_users_python_frame); own != stack.end())
      saved.lines[id] = trim(own->source);
  }
  std::ofstream(fs::path(folder) / (std::to_string(process.counted->pid) + ".json")) << format_history(saved);
}

std::map<pid_t, std::int64_t> MemoryLog::inherited_bytes() const {
  std::map<pid_t, std::int64_t> bytes;
  for (const auto& [pid, process] : running_) {
    if (process.inherited_bytes != 0) bytes[pid] = process.inherited_bytes;
  }
  return bytes;
}

void MemoryLog::stop_at(Clock::time_point time) {
  stopped_seconds_ = std::chrono::duration<double>(time.time_since_epoch()).count() - started_seconds_;
}

void MemoryLog::note_live_bytes(ProcessBytes now) {
  if (running_.contains(now.pid())) running_.at(now.pid()).live_bytes = now.bytes();
}

/// A process that goes on for long has not taken the signal as its end.
MemoryHistory MemoryLog::until_stop(MemoryHistory history) const {
  const auto after =
      std::ranges::upper_bound(history.spans, stopped_seconds_.value_or(INFINITY), {}, &MemorySpan::seconds);
  const auto count = static_cast<std::size_t>(after - history.spans.begin());
  if (count == history.spans.size() || count <= Stretch{0, history.spans.size()}.last_window().begin) return history;
  history.spans.resize(count);
  history.gains.clear();
  for (auto& [id, site] : history.sites) site.least_bytes.resize(count);
  return history;
}

void MemoryLog::add_job_growth(const JobHistory& job, const Conclusions& all, ProgramReport& report) {
  if (all.leader.spans.empty()) return;
  for (const JobRise& rise : rises_in_job(job, all.leader, tolerance_bytes_)) {
    if (std::ranges::count(all.judged, rise.pid) != 0) continue;
    JobGrowth& growth =
        report.job_growth.emplace_back(JobGrowth{rise, rise.pid != 0 ? job.processes.at(rise.pid).name : "",
                                                 python_stacks_.with_source(rise.birthplace, folder_)});
    if (!gains_.contains(rise.pid)) continue;
    const auto& [process, gains] = gains_.at(rise.pid);
    if (total_of(gains) >= scaled(rise.rise.bytes, kLeastShareOfGains)) growth.sites = named(gains, *process);
  }
}

void MemoryLog::add_to(ProgramReport& report, const JobHistory& job, Clock::time_point deadline) {
  Conclusions all = ended_;
  for (const auto& [pid, process] : running_)
    Clock::now() < deadline ? conclude(pid, process, all) : void(++report.unjudged_processes);
  for (auto& [pid, process] : running_) process.live_bytes.reset();
  if (report.unjudged_processes == 0) add_job_growth(job, all, report);
  report.memory = std::move(all.processes);
  report.copiers = std::move(all.copiers);
}

void MemoryLog::conclude(pid_t pid, const Running& process, Conclusions& into) {
  save_history(process);
  const SiteBytes copied = steady_copying(process.history, tolerance_bytes_);
  if (!copied.empty() && into.copiers.size() < kMaxEndedProcesses)
    into.copiers.push_back({pid, process.counted->rank(), total_of(copied), named(copied, *process.counted)});
  conclude_part(pid, process, false, into);
  if (used_gpu(process.history)) conclude_part(pid, process, true, into);
}

void MemoryLog::conclude_part(pid_t pid, const Running& process, bool on_gpu, Conclusions& into) {
  MemoryHistory history = until_stop(process.history.part(on_gpu));
  ProcessMemory memory{pid, process.counted->rank(), history.spans.size() * history.span_progress,
                       trend_of(history, tolerance_bytes_)};
  memory.on_gpu = on_gpu;
  memory.forked = process.inherited_bytes != 0;
  for (const MemorySpan& span : history.spans)
    memory.curve.push_back({span.seconds, span.least_live_bytes, span.resident_bytes});
  name_sites(process, memory);
  if (mentions_bounded_cache(memory)) leave_out_bounded_caches(process, history, memory);
  memory.trains = memory.trend.live && makes_gradients(history, memory.trend.live->basis);
  weigh_doubts(memory, tolerance_bytes_, [&](std::uint32_t variable) { return variables_.is_carried(variable); });
  memory.garbage = garbage_of(process, history);
  if (!on_gpu && memory.trend.live && process.live_bytes &&
      *process.live_bytes < history.spans.back().least_live_bytes - history.spans.back().untouched_bytes -
                                scaled(memory.trend.live->bytes, kShareOfFreedRise))
    memory.freed = std::exchange(memory.trend.live, std::nullopt);
  if (memory.trend.long_enough && !on_gpu) {
    if (into.judged.size() == kMostJudgedPids) into.judged.pop_front();
    into.judged.push_back(pid);
    if (seconds_of(history) > seconds_of(into.leader)) into.leader = {history.spans, history.span_progress};
  }

  const auto weight = [&](const ProcessMemory& one) {
    const std::int64_t bytes = one.trend.live.value_or(Rise{}).bytes;
    return std::tuple(one.trend.fragmented || one.trend.unaccounted, bytes > tolerance_bytes_ ? bytes : 0,
                      one.trend.late.has_value(), one.trend.unclear.has_value(), !one.filling.empty(),
                      one.trend.long_enough, one.progress);
  };
  std::vector<ProcessMemory>& all = into.processes;
  const auto place = std::ranges::find_if(all, [&](const ProcessMemory& one) { return weight(one) < weight(memory); });
  all.insert(place, std::move(memory));
  if (all.size() > kMaxEndedProcesses) all.pop_back();
}

void MemoryLog::name_sites(const Running& process, ProcessMemory& memory) {
  const MemoryTrend& trend = memory.trend;
  memory.growing = named(is_worth_naming(trend, tolerance_bytes_) ? trend.growing : SiteBytes(), *process.counted);
  memory.climbing = named(trend.climbing, *process.counted);
  memory.filling = named(trend.filling, *process.counted);
  memory.kept_late = named(trend.kept_late, *process.counted);
  memory.cached = named(total_of(trend.cached) >= kLeastNamedCacheBytes ? trend.cached : SiteBytes(), *process.counted);
}

void MemoryLog::leave_out_bounded_caches(const Running& process, MemoryHistory& history, ProcessMemory& memory) {
  std::map<std::uint32_t, Stack> stacks;
  for (const auto& [id, site] : history.sites) {
    if (site.kind == BlockKind::block || site.kind == BlockKind::mapping)
      stacks[id] = symbolizer_.name(site.stack.taken(), *process.counted->map);
  }
  memory.bounded_caches = take_out_bounded_caches(history, stacks, process.cache_settings);
  if (memory.bounded_caches.empty()) return;
  // Resident memory still holds the caches, so what was said of it stands.
  const MemoryTrend whole = std::exchange(memory.trend, trend_of(history, tolerance_bytes_));
  std::tie(memory.trend.resident, memory.trend.fragmented, memory.trend.filling, memory.trend.unaccounted) =
      std::tie(whole.resident, whole.fragmented, whole.filling, whole.unaccounted);
  name_sites(process, memory);
}

std::vector<SiteShare> MemoryLog::garbage_of(const Running& process, const MemoryHistory& history) {
  const HoldingsBySite& found = process.counted->most_garbage;
  SiteBytes bytes;
  for (const auto& [id, own] : found) {
    if (history.sites.contains(id)) bytes[id] = own.bytes;
  }
  if (total_of(bytes) <= std::max(kLeastNamedGarbageBytes, tolerance_bytes_)) return {};
  std::vector<SiteShare> sites = named(bytes, *process.counted);
  auto site = sites.begin();
  for (const auto& [id, unused] : bytes) site++->holdings = found.at(id).holdings;
  return sites;
}

std::vector<SiteShare> MemoryLog::named(const SiteBytes& shares, const CountedProcess& process) {
  std::vector<SiteShare> sites;
  std::map<std::uint32_t, Stack> python_stacks;
  for (const auto& [id, bytes] : shares) {
    const SentSite site = process.site(id);
    const auto [python, is_new] = python_stacks.try_emplace(site.python_stack);
    if (is_new) python->second = python_stacks_.with_source(site.python_stack, process.folder);
    Stack stack = named_fault({.stack = site.record.stack}, *process.map, symbolizer_).stack;
    cut_at_interpreter(stack);
    sites.push_back({bytes, site.record.kind, std::move(stack), python->second, site.record.block_bytes});
    if (const SiteHoldings* known = process.growth.holdings.of(id)) sites.back().holdings = known->scaled_to(bytes);
    if (!process.has_python()) sites.back().holdings = {{HoldingKind::native, bytes}};
  }
  return sites;
}

}  // namespace memprobe

#include "supervisor/program/memory_log.h"

#include <algorithm>
#include <csignal>
#include <tuple>
#include <utility>

#include "supervisor/process/process_watch.h"
#include "supervisor/program/job_processes.h"
#include "supervisor/program/program_listener.h"

namespace memprobe {
namespace {

/// A job starts new DataLoader workers in each epoch, and they are all alike.
constexpr std::size_t kMaxEndedProcesses = 32;
/// Naming a site means reading LibTorch's symbols, which takes a while.
constexpr std::int64_t kLeastNamedCacheBytes = 1 << 20;
constexpr std::int64_t kLeastNamedRiseBytes = 64 << 10;

struct ReadChange {
  SiteChange change;
  SiteHistory site;
};

std::optional<std::vector<ReadChange>> read_changes(std::string_view message, std::size_t count,
                                                    PythonStacks& python_stacks) {
  std::vector<ReadChange> changes;
  while (changes.size() < count) {
    ReadChange& next = changes.emplace_back();
    if (!read_record(message, next.change)) return std::nullopt;
    const std::optional<SentSite> site = next.change.is_new ? read_site(message, python_stacks) : SentSite();
    if (!site) return std::nullopt;
    next.site = {site->record.kind, site->record.stack, site->python_stack, site->record.block_bytes};
  }
  return changes;
}

Words cache_settings_of(pid_t pid) {
  Words environment = split(process_file(pid, "environ"), '\0');
  std::erase_if(environment, [](const std::string& entry) { return !is_cache_setting(entry); });
  return environment;
}

bool mentions_bounded_cache(const ProcessMemory& memory) {
  return std::ranges::any_of(std::array{&memory.growing, &memory.climbing, &memory.cached}, [](const auto* sites) {
    return std::ranges::any_of(*sites, [](const SiteShare& site) { return fills_bounded_cache(site.stack); });
  });
}

}  // namespace

void MemoryLog::take(std::string_view message, pid_t pid) {
  SpanRecord record;
  const auto changes =
      read_record(message, record) ? read_changes(message, record.changes, python_stacks_) : std::nullopt;
  if (!changes) return;
  if (record.first) {
    if (record.replaces_history) running_.erase(pid);
    std::erase_if(running_, [&](const auto& entry) {
      const bool ended = entry.first == pid || kill(entry.first, 0) != 0;
      if (ended) conclude(entry.first, entry.second, ended_);
      return ended;
    });
    running_.emplace(pid, Running{{},
                                  MemoryMap(pid),
                                  working_folder_of(pid),
                                  text_in(record.rank),
                                  record.forked ? record.span.resident_bytes : 0,
                                  cache_settings_of(pid),
                                  record.has_python});
  }
  const auto found = running_.find(pid);
  if (found == running_.end()) return;
  Running& process = found->second;
  if (record.new_libraries && !record.first) process.map = MemoryMap(pid);
  for (const auto& [change, site] : *changes)
    process.history.sites.try_emplace(change.site, site).first->second.latest_bytes += change.bytes;
  process.history.add(record.span);
}

void MemoryLog::take(const Walk& walk, pid_t pid) {
  if (const auto found = running_.find(pid); found != running_.end()) found->second.holdings.add(walk);
}

std::map<pid_t, std::int64_t> MemoryLog::inherited_bytes() const {
  std::map<pid_t, std::int64_t> bytes;
  for (const auto& [pid, process] : running_) {
    if (process.inherited_bytes != 0) bytes[pid] = process.inherited_bytes;
  }
  return bytes;
}

void MemoryLog::add_to(ProgramReport& report, Clock::time_point deadline) {
  Conclusions all = ended_;
  for (const auto& [pid, process] : running_)
    Clock::now() < deadline ? conclude(pid, process, all) : void(++report.unjudged_processes);
  report.memory = std::move(all.processes);
  report.copiers = std::move(all.copiers);
}

void MemoryLog::conclude(pid_t pid, const Running& process, Conclusions& into) {
  const SiteBytes copied = steady_copying(process.history, tolerance_bytes_);
  if (!copied.empty() && into.copiers.size() < kMaxEndedProcesses)
    into.copiers.push_back({pid, process.rank, total_of(copied), named(copied, process)});
  conclude_part(pid, process, false, into.processes);
  const auto used_gpu = [](const MemorySpan& span) {
    return span.least_device_bytes + span.allocated_device_bytes != 0;
  };
  if (std::ranges::any_of(process.history.spans, used_gpu)) conclude_part(pid, process, true, into.processes);
}

void MemoryLog::conclude_part(pid_t pid, const Running& process, bool on_gpu, std::vector<ProcessMemory>& into) {
  MemoryHistory history = process.history.part(on_gpu);
  ProcessMemory memory{pid, process.rank, history.spans.size() * history.span_progress,
                       trend_of(history, tolerance_bytes_)};
  memory.on_gpu = on_gpu;
  memory.forked = process.inherited_bytes != 0;
  for (const MemorySpan& span : history.spans)
    memory.curve.push_back({span.seconds - started_seconds_, span.least_live_bytes, span.resident_bytes});
  name_sites(process, memory);
  if (mentions_bounded_cache(memory)) leave_out_bounded_caches(process, history, memory);

  const auto weight = [&](const ProcessMemory& one) {
    const std::int64_t bytes = one.trend.live.value_or(Rise{}).bytes;
    return std::tuple(one.trend.fragmented || one.trend.unaccounted, bytes > tolerance_bytes_ ? bytes : 0,
                      one.trend.unclear, !one.filling.empty(), one.trend.long_enough, one.progress);
  };
  const auto place = std::ranges::find_if(into, [&](const ProcessMemory& one) { return weight(one) < weight(memory); });
  into.insert(place, std::move(memory));
  if (into.size() > kMaxEndedProcesses) into.pop_back();
}

void MemoryLog::name_sites(const Running& process, ProcessMemory& memory) {
  const MemoryTrend& trend = memory.trend;
  const bool rose = trend.live.value_or(Rise{}).bytes > std::min(kLeastNamedRiseBytes, tolerance_bytes_);
  memory.growing = named(rose || trend.fragmented ? trend.growing : SiteBytes(), process);
  memory.climbing = named(trend.climbing, process);
  memory.filling = named(trend.filling, process);
  memory.cached = named(total_of(trend.cached) >= kLeastNamedCacheBytes ? trend.cached : SiteBytes(), process);
}

void MemoryLog::leave_out_bounded_caches(const Running& process, MemoryHistory& history, ProcessMemory& memory) {
  std::map<std::uint32_t, Stack> stacks;
  for (const auto& [id, site] : history.sites) {
    if (site.kind == BlockKind::block || site.kind == BlockKind::mapping)
      stacks[id] = symbolizer_.name(site.stack.taken(), process.map);
  }
  memory.bounded_caches = take_out_bounded_caches(history, stacks, process.cache_settings);
  if (memory.bounded_caches.empty()) return;
  // Resident memory still holds the caches, so what was said of it stands.
  const MemoryTrend whole = std::exchange(memory.trend, trend_of(history, tolerance_bytes_));
  std::tie(memory.trend.resident, memory.trend.fragmented, memory.trend.filling, memory.trend.unaccounted) =
      std::tie(whole.resident, whole.fragmented, whole.filling, whole.unaccounted);
  name_sites(process, memory);
}

std::vector<SiteShare> MemoryLog::named(const SiteBytes& shares, const Running& process) {
  std::vector<SiteShare> sites;
  std::map<std::uint32_t, Stack> python_stacks;
  for (const auto& [id, bytes] : shares) {
    const SiteHistory& site = process.history.sites.at(id);
    const auto [python, is_new] = python_stacks.try_emplace(site.python_stack);
    if (is_new) python->second = with_source(python_stacks_.stack_of(site.python_stack), process.folder);
    Stack stack = named_fault({.stack = site.stack}, process.map, symbolizer_).stack;
    cut_at_interpreter(stack);
    sites.push_back({bytes, site.kind, std::move(stack), python->second, site.block_bytes});
    if (const SiteHoldings* known = process.holdings.of(id)) sites.back().holdings = known->scaled_to(bytes);
    if (!process.has_python) sites.back().holdings = {{HoldingKind::native, bytes}};
  }
  return sites;
}

}  // namespace memprobe

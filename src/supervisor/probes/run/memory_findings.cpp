#include "supervisor/probes/run/memory_findings.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "common/base/numbers.h"
#include "common/base/text.h"
#include "supervisor/probes/run/growth_sites.h"
#include "supervisor/program/job_processes.h"
#include "supervisor/verdict/fingerprint.h"
#include "supervisor/verdict/frames.h"

namespace memprobe {
namespace {

constexpr std::size_t kMaxNamedInNote = 3;
/// An interpreter's own tables grow by this much.
constexpr std::int64_t kLeastNotedRiseBytes = 128 << 10;

double rate_of(const Rise& rise) { return static_cast<double>(rise.bytes) / std::max(rise.seconds, 1e-6); }

std::string describe_rise(const Rise& rise) {
  const std::string by_step =
      rise.steps > 0 ? roughly_size(static_cast<double>(rise.bytes) / rise.steps) + " a step, " : "";
  return fmt::format("{} in {:.3g} s ({}{} a second)", roughly_size(rise.bytes), rise.seconds, by_step,
                     roughly_size(rate_of(rise)));
}

/// "tensors from train.py:12", for the first few.
std::string name_growth_sites(const std::vector<GrowthSite>& groups) {
  Words names;
  std::set<std::pair<Held, std::string>> named;
  for (const GrowthSite& group : groups) {
    const std::string line = users_line(group.site.python_stack);
    if (named.emplace(group.held, line).second)
      names.push_back(describe_growth_site(group) + (line.empty() ? "" : " from " + line.substr(line.rfind('/') + 1)) +
                      (group.holder && !group.holder->container.empty() ? " in " + group.holder->path : ""));
  }
  return names.empty() ? "" : ": " + first_few(names, kMaxNamedInNote);
}

Finding finding_at(FindingKind kind, const GrowthSite& group, const ProcessMemory& process, const Rise& rise) {
  return {.kind = kind,
          .buffer = Buffer{buffer_name(group)},
          .stack = group.site.stack,
          .program = ProgramPlace{.python_stack = group.site.python_stack, .pid = process.pid, .rank = process.rank},
          .growth = rise.basis};
}

std::vector<Finding> leak_findings(const ProcessMemory& process, std::vector<GrowthSite> groups, const Rise& rise) {
  if (groups.empty()) groups.push_back({.held = process.on_gpu ? Held::device_tensors : Held::blocks, .share = 1});
  std::vector<Finding> findings;
  for (const GrowthSite& group : groups) {
    Finding& finding = findings.emplace_back(finding_at(FindingKind::leak, group, process, rise));
    const Rise own{static_cast<std::int64_t>(group.share * static_cast<double>(rise.bytes)), rise.seconds, rise.steps};
    finding.buffer->size_bytes = own.bytes;
    finding.holder = group.holder;
    finding.message = fmt::format("{} grew by {}, which is {:.0f}% of the growth", describe_growth_site(group),
                                  describe_rise(own), 100 * group.share);
    if (!advice_for(group).empty()) finding.message += "; " + advice_for(group);
  }
  return findings;
}

/// A tensor or an array that fills is the program's own buffer, whose size it chose. An extension's block is its pool.
std::optional<Rise> rise_in_pool(const ProcessMemory& process) {
  const std::vector<GrowthSite> groups = growth_sites_among(process.filling);
  return !groups.empty() && groups[0].held == Held::pool ? process.trend.resident : std::nullopt;
}

Finding fragmentation_finding(const ProcessMemory& process, const Rise& resident) {
  const std::vector<GrowthSite> groups = growth_sites_among(process.growing);
  Finding finding =
      finding_at(FindingKind::fragmentation, groups.empty() ? GrowthSite{} : groups[0], process, resident);
  finding.buffer.reset();
  finding.message = fmt::format(
      "resident memory grew by {} more than live memory did, so the allocator cannot use freed memory again. {}"
      "With glibc's malloc, set MALLOC_MMAP_THRESHOLD_=65536, so that large blocks go back to the system, or preload "
      "jemalloc or tcmalloc",
      describe_rise(resident),
      groups.empty() ? "" : "Small blocks that are kept, such as those from this line, split it up. ");
  return finding;
}

Finding unaccounted_finding(const ProcessMemory& process, const Rise& rise) {
  Finding finding = finding_at(FindingKind::leak, {}, process, rise);
  finding.buffer->size_bytes = rise.bytes;
  finding.message = fmt::format(
      "resident memory outside malloc and all mappings that memprobe saw being made grew by {}. A native library may "
      "be filling a static array or calling the kernel itself, or threads may never be joined",
      describe_rise(rise));
  return finding;
}

std::vector<Finding> findings_of(const ProcessMemory& process, std::int64_t tolerance_bytes) {
  const MemoryTrend& trend = process.trend;
  std::vector<Finding> findings;
  if (trend.live && trend.live->bytes > tolerance_bytes)
    findings = leak_findings(process, growth_sites_among(process.growing), *trend.live);
  if (trend.fragmented && trend.resident) findings.push_back(fragmentation_finding(process, *trend.resident));
  if (trend.unaccounted) findings.push_back(unaccounted_finding(process, *trend.unaccounted));
  if (const std::optional<Rise> rise = rise_in_pool(process))
    findings.push_back(leak_findings(process, growth_sites_among(process.filling), *rise)[0]);
  return findings;
}

std::int64_t bounded_bytes_of(const ProcessMemory& process) {
  std::int64_t bytes = 0;
  for (const BoundedCache& cache : process.bounded_caches) bytes += cache.live_bytes;
  return bytes;
}

void add_once(Words& notes, const std::string& note) {
  if (std::ranges::count(notes, note) == 0) notes.push_back(note);
}

/// Processes that run the same code leak in the same places.
void add_unless_known(Finding finding, std::size_t earlier, std::vector<Finding>& findings) {
  const auto end = findings.begin() + static_cast<std::ptrdiff_t>(earlier);
  const auto known = std::find_if(findings.begin(), end, [&](const Finding& one) {
    const bool has_same_holder = one.holder && finding.holder && !one.holder->container.empty() &&
                                 one.holder->container == finding.holder->container &&
                                 one.buffer->name == finding.buffer->name;
    return has_same_holder || fingerprint(one) == fingerprint(finding);
  });
  known == end ? findings.push_back(std::move(finding)) : void(++known->count);
}

/// A tensor on a GPU has its description, its Python object and the allocator's books on the host, which grow with it.
/// Python asks for memory in arenas, from whichever line fills the last one, so a small part can be at any line.
void drop_host_side_of_device_tensors(std::vector<Finding>& findings, std::int64_t tolerance_bytes) {
  const auto holds = [](const Finding& one, Held held) {
    return one.buffer && one.buffer->name == buffer_name({held});
  };
  std::set<std::string> lines;
  for (const Finding& one : findings) {
    if (holds(one, Held::device_tensors)) lines.insert(users_line(one.program->python_stack));
  }
  std::erase_if(findings, [&](const Finding& one) {
    if (lines.empty() || !holds(one, Held::blocks)) return false;
    if (std::cmp_less_equal(one.buffer->size_bytes.value_or(0), tolerance_bytes)) return true;
    const std::string line = users_line(one.program->python_stack);
    return (!line.empty() && lines.contains(line)) ||
           (!one.stack.empty() && one.stack[0].module.ends_with("libc10_cuda.so"));
  });
}

void add_memory_notes(const ProcessMemory& process, std::int64_t tolerance_bytes, Words& notes) {
  const MemoryTrend& trend = process.trend;
  const std::string whose = process.rank.empty() ? "" : "in rank " + process.rank + ", ";
  if (trend.live && trend.live->bytes >= kLeastNotedRiseBytes && trend.live->bytes <= tolerance_bytes) {
    add_once(notes, fmt::format("{}{} memory grew steadily by {}, within the --tolerance of {}{}", whose,
                                process.on_gpu ? "GPU" : "live", describe_rise(*trend.live),
                                describe_size(static_cast<std::uint64_t>(tolerance_bytes)),
                                name_growth_sites(growth_sites_among(process.growing))));
  }
  for (const BoundedCache& cache : process.bounded_caches) {
    const std::int64_t full_bytes = cache.touched_bytes / cache.entries * cache.capacity;
    if (full_bytes <= tolerance_bytes) continue;
    add_once(notes,
             fmt::format("{}{} had about {} of the {} entries that {} allows, and takes about {} when full", whose,
                         cache.name, cache.entries, cache.capacity, cache.setting, roughly_size(full_bytes)));
  }
  if (!process.cached.empty()) {
    add_once(notes,
             fmt::format("{}{} built up and then levelled off, as a cache does{}", whose,
                         roughly_size(total_of(trend.cached)), name_growth_sites(growth_sites_among(process.cached))));
  }
  if (trend.resident && !trend.fragmented && !rise_in_pool(process)) {
    const std::vector<GrowthSite> filled = growth_sites_among(process.filling);
    const std::string line = filled.empty() ? "" : users_line(filled[0].site.python_stack);
    add_once(notes, fmt::format("{}resident memory grew by {} more than live memory did, {}", whose,
                                describe_rise(*trend.resident),
                                filled.empty() ? "as malloc leaves gaps between the blocks that are kept"
                                               : "as the program fills a block that it had allocated" +
                                                     (line.empty() ? "" : " at " + line)));
  }
}

const ProcessMemory* first_unclear(const std::vector<ProcessMemory>& processes) {
  const auto found =
      std::ranges::find_if(processes, [](const ProcessMemory& one) { return one.trend.unclear.has_value(); });
  return found != processes.end() ? &*found : nullptr;
}

}  // namespace

void add_memory_findings(const ProgramReport& seen, std::int64_t tolerance_bytes, Result& result) {
  const std::vector<ProcessMemory>& processes = seen.memory;
  if (processes.empty()) return;
  const auto on_host = std::ranges::find(processes, false, &ProcessMemory::on_gpu);
  if (on_host != processes.end())
    result.curves = {on_host->curve, on_host->pid,
                     name_of_process(on_host->pid, on_host->forked, on_host->rank, seen.pid)};
  if (!processes[0].trend.long_enough) return;
  std::vector<Finding> findings;
  Rise fastest;
  std::int64_t cached_bytes = 0;
  std::int64_t resident_bytes = 0;
  std::optional<std::int64_t> device_bytes;
  std::size_t noted = 0;
  bool fills_cache = false;
  for (const ProcessMemory& process : processes) {
    const MemoryTrend& trend = process.trend;
    if (!trend.long_enough) continue;
    const std::size_t earlier = findings.size();
    for (Finding& finding : findings_of(process, tolerance_bytes))
      add_unless_known(std::move(finding), earlier, findings);
    for (const std::optional<Rise>& rise : {trend.live, trend.unaccounted, rise_in_pool(process)}) {
      if (rise && rise->bytes > fastest.bytes) fastest = *rise;
    }
    if (process.on_gpu) device_bytes = std::max(device_bytes.value_or(0), trend.live.value_or(Rise{}).bytes);
    const std::int64_t bounded_bytes = bounded_bytes_of(process);
    cached_bytes = std::max(cached_bytes, total_of(trend.cached) + bounded_bytes);
    fills_cache = fills_cache || bounded_bytes > tolerance_bytes;
    resident_bytes = std::max(resident_bytes, process.curve.back().resident_bytes - process.curve[0].resident_bytes);
    const std::size_t notes_before = result.notes.size();
    if (noted < kMaxNamedInNote) add_memory_notes(process, tolerance_bytes, result.notes);
    noted += result.notes.size() == notes_before ? 0 : 1;
  }
  drop_host_side_of_device_tensors(findings, tolerance_bytes);
  std::ranges::stable_sort(findings, std::greater(), [](const Finding& one) {
    return one.buffer ? one.buffer->size_bytes.value_or(0) : UINT64_MAX;  // fragmentation has no buffer, and leads
  });
  result.findings.insert(result.findings.end(), findings.begin(), findings.end());
  result.metrics.update({{"leaked_bytes", fastest.bytes},
                         {"leaked_bytes_per_second", std::llround(rate_of(fastest))},
                         {"cached_bytes", cached_bytes},
                         {"rss_growth_bytes", resident_bytes}});
  if (fastest.steps > 0)
    result.metrics["leaked_bytes_per_step"] = std::llround(static_cast<double>(fastest.bytes) / fastest.steps);
  if (device_bytes) result.metrics["device_leaked_bytes"] = *device_bytes;
  if (const ProcessMemory* unclear = first_unclear(processes)) result.unclear_growth = unclear->trend.unclear;
  if (obstacle_in_memory(processes)) return;
  result.summary = fastest.bytes < kLeastNotedRiseBytes ? "no steady growth" : "growth within the tolerance";
  if (fills_cache) result.summary += ", beside a bounded cache";
}

std::optional<Trouble> obstacle_in_memory(const std::vector<ProcessMemory>& processes) {
  if (const ProcessMemory* unclear = first_unclear(processes)) {
    return Trouble{
        Obstacle::too_short,
        fmt::format("the run was too short to tell: memory was still growing at its end, and had not done so "
                    "for long enough to be a leak{}. Let it run for longer",
                    name_growth_sites(growth_sites_among(unclear->climbing)))};
  }
  if (std::ranges::any_of(processes, [](const ProcessMemory& one) { return one.trend.long_enough; }))
    return std::nullopt;
  return Trouble{
      Obstacle::too_short,
      "the run was too short to tell a leak from start-up: no process repeated its work often enough. Let it "
      "run for more steps. Imports, loading and compiling do not count"};
}

}  // namespace memprobe

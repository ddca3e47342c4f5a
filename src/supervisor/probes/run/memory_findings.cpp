#include "supervisor/probes/run/memory_findings.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "common/base/numbers.h"
#include "common/base/text.h"
#include "supervisor/probes/run/growth_words.h"
#include "supervisor/program/job_processes.h"
#include "supervisor/verdict/fingerprint.h"
#include "supervisor/verdict/frames.h"

namespace memprobe {
namespace {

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

/// An evaluation may gather its results, but has no use for their graphs.
std::optional<Rise> late_leak_of(const ProcessMemory& process) {
  return std::ranges::any_of(growth_sites_among(process.kept_late), keeps_graphs) ? process.trend.late : std::nullopt;
}

/// A helper whose blocks were not counted may only have been starting up.
bool is_certain(const JobGrowth& growth) {
  return growth.pid == 0 || !growth.sites.empty() || growth.rise.seconds >= kLeastRecentSeconds;
}

std::vector<Finding> findings_of(const JobGrowth& growth, const ProgramReport& seen) {
  if (!growth.sites.empty()) return leak_findings({.pid = growth.pid}, growth_sites_among(growth.sites), growth.rise);
  const std::string rise = describe_rise(growth.rise);
  std::string message = fmt::format(
      "process {} ({}) grew by {}. memprobe counts blocks only where LibTorch is loaded, so it knows no more than "
      "where that process was started",
      growth.pid, growth.process_name, rise);
  if (growth.rise.basis.rule == GrowthRule::piling_processes)
    message =
        fmt::format("processes piled up: {} more were alive, and the job grew by {}. End each once its work is done",
                    growth.count, rise);
  if (std::ranges::any_of(growth.python_stack,
                          [](const Frame& one) { return one.file.ends_with("/data/dataloader.py"); }))
    message += ". A DataLoader's workers live for as long as their iterator is kept";
  if (growth.rise.basis.rule == GrowthRule::piling_segments)
    message = fmt::format(
        "shared memory piled up: {} more segments took {} more. Close and unlink each once it is no longer needed",
        growth.count, roughly_size(growth.rise.bytes));
  return {{.kind = FindingKind::leak,
           .message = message,
           .buffer =
               Buffer{growth.rise.basis.rule == GrowthRule::piling_segments ? "block" : "processes", growth.rise.bytes},
           .program = ProgramPlace{.python_stack = growth.python_stack, .pid = growth.pid != 0 ? growth.pid : seen.pid},
           .growth = growth.rise.basis}};
}

/// Returns the fastest of those rises. Segments that a process keeps mapped are its own leak.
Rise add_job_leaks(const ProgramReport& seen, std::vector<Finding>& findings) {
  Rise fastest;
  const bool has_own_leak = !findings.empty();
  for (const JobGrowth& growth : seen.job_growth) {
    if (!is_certain(growth) ||
        (has_own_leak && growth.rise.basis.rule == GrowthRule::piling_segments && growth.birthplace == 0))
      continue;
    const std::size_t earlier = findings.size();
    for (Finding& finding : findings_of(growth, seen)) add_unless_known(std::move(finding), earlier, findings);
    if (growth.rise.bytes > fastest.bytes) fastest = growth.rise;
  }
  return fastest;
}

std::string why_unclear(const ProcessMemory& process) {
  const std::string sites = name_growth_sites(growth_sites_among(process.climbing));
  switch (process.trend.unclear.value_or(GrowthBasis()).rule) {
    case GrowthRule::one_call:
      return "memory grew within one call into a library, which may well free it as it returns" + sites +
             ". Make that call several times";
    case GrowthRule::replaced_blocks:
      return "ever larger blocks replaced each other" + sites +
             ". That is a leak if each is built from the last, and none if the batches are sorted by length. Run more "
             "than one epoch, or shuffle them";
    default:
      return "memory was still growing at its end, and had not done so for long enough to be a leak" + sites +
             ". Let it run for longer";
  }
}

std::vector<Finding> findings_of(const ProcessMemory& process, std::int64_t tolerance_bytes) {
  const MemoryTrend& trend = process.trend;
  std::vector<Finding> findings;
  if (trend.live && trend.live->bytes > tolerance_bytes)
    findings = leak_findings(process, growth_sites_among(process.growing), *trend.live);
  if (const std::optional<Rise> late = late_leak_of(process)) {
    std::vector<GrowthSite> graphs = growth_sites_among(process.kept_late);
    std::erase_if(graphs, std::not_fn(keeps_graphs));
    findings = leak_findings(process, graphs, *late);
  }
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

/// A tensor on a GPU has its description, its Python object and the allocator's books on the host, which grow with it.
/// Python asks for memory in arenas, from whichever line fills the last one, so a small part can be at any line.
void drop_host_side_of_device_tensors(std::vector<Finding>& findings, std::int64_t tolerance_bytes) {
  const auto holds = [](const Finding& one, Held held) {
    return one.buffer && one.buffer->name == buffer_name({held});
  };
  std::set<std::string> lines;
  std::uint64_t device_bytes = 0;
  for (const Finding& one : findings) {
    if (!holds(one, Held::device_tensors)) continue;
    lines.insert(users_line(one.program->python_stack));
    device_bytes += one.buffer->size_bytes.value_or(0);
  }
  std::erase_if(findings, [&](const Finding& one) {
    if (lines.empty() || !holds(one, Held::blocks)) return false;
    if (std::cmp_less_equal(one.buffer->size_bytes.value_or(0), tolerance_bytes)) return true;
    const std::string line = users_line(one.program->python_stack);
    // A device that runs on the host may take its memory from there, on a thread of its driver's.
    const std::uint64_t bytes = one.buffer->size_bytes.value_or(0);
    const bool is_as_much = 4 * bytes > 3 * device_bytes && 4 * bytes < 5 * device_bytes;
    return (line.empty() ? is_as_much : lines.contains(line)) ||
           (!one.stack.empty() && one.stack[0].module.ends_with("libc10_cuda.so"));
  });
}

void name_only_device(const std::string& device, Result& result) {
  result.counted_device = device;
  for (Finding& one : result.findings) one.message = replaced(one.message, " on the device", " on " + device);
}

std::string summary_of(const std::vector<ProcessMemory>& processes, const Rise& fastest, bool fills_cache) {
  const auto grew_harmlessly = [](const ProcessMemory& one) {
    return !one.made_afresh.empty() || one.freed || one.trend.late;
  };
  const std::string beside = fills_cache ? ", beside a bounded cache" : "";
  if (std::ranges::any_of(processes, grew_harmlessly)) return "growth that is no leak" + beside;
  return (fastest.bytes < kLeastNotedRiseBytes ? "no steady growth" : "growth within the tolerance") + beside;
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
  if (std::ranges::none_of(processes, [](const ProcessMemory& one) { return one.trend.long_enough; }))
    return add_memory_notes(processes[0], tolerance_bytes, result.notes);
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
    for (const std::optional<Rise>& rise :
         {trend.live, trend.unaccounted, rise_in_pool(process), late_leak_of(process)}) {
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
  fastest = std::ranges::max(fastest, add_job_leaks(seen, findings), {}, &Rise::bytes);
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
  if (seen.counted_devices.size() == 2) name_only_device(seen.counted_devices[1], result);
  if (device_bytes) result.metrics["device_leaked_bytes"] = *device_bytes;
  if (const ProcessMemory* unclear = first_unclear(processes)) result.unclear_growth = unclear->trend.unclear;
  if (findings.empty() && !obstacle_in_memory(seen)) result.summary = summary_of(processes, fastest, fills_cache);
}

std::optional<Trouble> obstacle_in_memory(const ProgramReport& seen) {
  const std::vector<ProcessMemory>& processes = seen.memory;
  if (const ProcessMemory* unclear = first_unclear(processes))
    return Trouble{Obstacle::too_short, "the run was too short to tell: " + why_unclear(*unclear)};
  for (const JobGrowth& growth : seen.job_growth) {
    if (!is_certain(growth))
      return Trouble{Obstacle::too_short, fmt::format("the run was too short to tell: process {} ({}) grew by {}, and "
                                                      "may only have been starting. Let it run for longer",
                                                      growth.pid, growth.process_name, describe_rise(growth.rise))};
  }
  if (std::ranges::any_of(processes, [](const ProcessMemory& one) { return one.trend.long_enough; }))
    return std::nullopt;
  return Trouble{
      Obstacle::too_short,
      "the run was too short to tell a leak from start-up: no process repeated its work often enough. Let it "
      "run for more steps. Imports, loading and compiling do not count"};
}

}  // namespace memprobe

#include "supervisor/probes/run/peak_findings.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/numbers.h"
#include "supervisor/probes/run/program_obstacles.h"
#include "supervisor/verdict/frames.h"
#include "supervisor/verdict/peak_changes.h"

namespace memprobe {
namespace {

bool has_stacks(const PeakSite& site) { return !site.python_stack.empty() || !site.stack.empty(); }

/// It lies at the site for which `weight` is greatest.
template <typename Weight>
Finding peak_finding(FindingKind kind, std::string message, const Peak& peak, Weight weight) {
  const PeakSite site = peak.sites.empty() ? PeakSite() : std::ranges::max(peak.sites, {}, [&](const PeakSite& one) {
    return std::pair(has_stacks(one), weight(one));
  });
  return {
      .kind = kind,
      .message = std::move(message),
      .stack = site.stack,
      .program =
          ProgramPlace{.python_stack = site.python_stack, .pid = peak.processes[0].pid, .rank = peak.processes[0].rank},
      .holder = site.holder};
}

void add_out_of_memory(const ProgramReport& seen, const Peak& peak, Result& result) {
  const bool failed = !seen.partial && failed_by_itself(seen);
  if (failed && seen.killed_for_memory != 0) {
    result.findings.push_back(peak_finding(FindingKind::out_of_memory,
                                           fmt::format("the kernel killed process {} for lack of memory, where the job "
                                                       "could have {}. At the peak, this line held the most",
                                                       seen.killed_for_memory, roughly_size(peak.limit_bytes)),
                                           peak, [](const PeakSite& site) { return site.bytes; }));
  } else if (const std::optional<Refusal>& refusal = seen.refusal) {
    const std::string size = roughly_size(refusal->bytes);
    if (!failed || refusal->was_overcome) {
      const std::string line = users_line(refusal->place.python_stack);
      if (!seen.partial)
        result.notes.push_back(fmt::format("an allocation of {} was refused{}, and the program went on", size,
                                           line.empty() ? "" : " at " + line));
      return;
    }
    const std::string limit = refusal->address_limit_bytes
                                  ? "ulimit -v allows " + roughly_size(*refusal->address_limit_bytes)
                                  : "the job could have " + roughly_size(peak.limit_bytes);
    result.findings.push_back({.kind = FindingKind::out_of_memory,
                               .message = fmt::format("an allocation of {} was refused, where {}", size, limit),
                               .buffer = Buffer{"block", refusal->bytes},
                               .stack = refusal->stack,
                               .program = refusal->place});
    if (refusal->place.pid != peak.processes[0].pid || 100 * refusal->moment.live_bytes < 99 * peak.live_bytes)
      result.at_refusal = refusal->moment;
  }
}

void compare_with_baseline(const ProgramRequest& asked, Peak& peak, Result& result) {
  constexpr std::int64_t kUsualTolerancePercent = 5;
  const Peak& before = *asked.baseline_peak;
  add_changes(before, peak);
  const std::int64_t tolerance = asked.peak_tolerance_bytes.value_or(before.live_bytes * kUsualTolerancePercent / 100);
  if (peak.live_bytes - before.live_bytes <= tolerance) return;
  result.findings.push_back(peak_finding(
      FindingKind::peak_growth,
      fmt::format("the peak of {} is {} above the baseline's, and the tolerance is {}. This line grew the most",
                  roughly_size(peak.live_bytes), roughly_size(peak.live_bytes - before.live_bytes),
                  roughly_size(tolerance)),
      peak, [](const PeakSite& site) { return site.change_bytes.value_or(0); }));
}

/// Files get what the rest leaves, as libraries read much more of theirs while the process exits.
void account_for_resident_size(Peak& peak, Result& result) {
  constexpr std::int64_t kLeastNotedKeptBytes = 64 << 20;
  std::int64_t& resident_bytes = peak.processes[0].resident_bytes;
  resident_bytes = std::max(resident_bytes, result.metrics.value("peak_resident_bytes", std::int64_t{0}));
  result.metrics["peak_resident_bytes"] = resident_bytes;
  peak.file_bytes =
      std::max<std::int64_t>(resident_bytes - peak.live_bytes - peak.static_bytes - peak.allocator_bytes, 0);
  if (peak.allocator_bytes < std::max(kLeastNotedKeptBytes, resident_bytes / 10)) return;
  result.notes.push_back(
      fmt::format("the allocator kept about {} of freed memory. With glibc's malloc, MALLOC_MMAP_THRESHOLD_=65536 "
                  "gives that back, at some cost in speed",
                  roughly_size(peak.allocator_bytes)));
}

}  // namespace

void add_peak_findings(const ProgramRequest& asked, const ProgramReport& seen, Result& result) {
  if (!seen.peak || seen.watched_processes == 0) return;
  Peak& peak = result.peak.emplace(*seen.peak);
  account_for_resident_size(peak, result);
  add_out_of_memory(seen, peak, result);
  peak.budget_bytes = asked.budget_bytes;
  if (asked.budget_bytes && peak.live_bytes > *asked.budget_bytes) {
    result.findings.push_back(
        peak_finding(FindingKind::over_budget,
                     fmt::format("the peak of {} is {} over the budget of {}. This line held the most",
                                 roughly_size(peak.live_bytes), roughly_size(peak.live_bytes - *asked.budget_bytes),
                                 describe_size(static_cast<std::uint64_t>(*asked.budget_bytes))),
                     peak, [](const PeakSite& site) { return site.bytes; }));
  }
  if (asked.baseline_peak) compare_with_baseline(asked, peak, result);
  if (asked.baseline_lacks_peak)
    result.notes.emplace_back("the baseline has no peak, so only its findings were compared");
  if (seen.cached_device_tensors + seen.device_allocations != 0)
    result.notes.emplace_back("the program used a GPU, and this peak is that of the host's memory alone");
  if (seen.missed_activations)
    result.notes.emplace_back(
        "no graph was seen to save a tensor. If this LibTorch binds its own calls, its activations count as tensors");
}

}  // namespace memprobe

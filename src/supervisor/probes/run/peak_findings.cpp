#include "supervisor/probes/run/peak_findings.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/numbers.h"
#include "supervisor/probes/run/program_obstacles.h"
#include "supervisor/verdict/frames.h"
#include "supervisor/verdict/layers/tradeoffs.h"
#include "supervisor/verdict/peak_changes.h"

namespace memprobe {
namespace {

bool has_stacks(const PeakSite& site) { return !site.python_stack.empty() || !site.stack.empty(); }

std::string layer_in(const PeakSite& site) {
  return (site.forward_stack.empty() ? "" : ", in its backward pass") +
         (site.module.empty() ? "" : (site.module.starts_with(kAfterModule) ? ", " : ", for ") + site.module);
}

/// It lies at the site for which `weight` is greatest.
template <typename Weight>
Finding peak_finding(FindingKind kind, const std::string& message, const Peak& peak, Weight weight) {
  const PeakSite site = peak.sites.empty() ? PeakSite() : std::ranges::max(peak.sites, {}, [&](const PeakSite& one) {
    return std::pair(has_stacks(one), weight(one));
  });
  return {.kind = kind,
          .message = message + layer_in(site),
          .stack = site.stack,
          .program = ProgramPlace{.python_stack = site.forward_stack.empty() ? site.python_stack : site.forward_stack,
                                  .pid = peak.processes[0].pid,
                                  .rank = peak.processes[0].rank},
          .holder = site.holder};
}

std::string limit_at(const Refusal& refusal, const Peak& peak) {
  if (peak.gpu)
    return fmt::format("{} had {} in tensors, and PyTorch had reserved up to {}", *peak.gpu,
                       roughly_size(refusal.moment.live_bytes), roughly_size(peak.reserved_bytes));
  Words limits;
  for (const auto& [option, bytes] : refusal.ulimits)
    limits.push_back(fmt::format("ulimit {} allows {}", option, roughly_size(bytes)));
  return limits.empty() ? "the job could have " + roughly_size(peak.limit_bytes) : join(limits, " and ");
}

void add_refusal(const ProgramReport& seen, const Refusal& refusal, const Peak& peak, Result& result) {
  const std::string size = roughly_size(refusal.bytes);
  if (seen.partial) return;
  // A job that catches the error does not fit on a simulated card either.
  const bool is_simulated = peak.gpu && seen.simulation.has(kHasValues) && seen.signal_from_outside == 0;
  if (is_simulated && !seen.simulation.has(kWasRefused)) return;
  if (!is_simulated && (!failed_by_itself(seen) || refusal.was_overcome)) {
    const std::string line = users_line(refusal.place.python_stack);
    result.notes.push_back(fmt::format("an allocation of {} was refused{}, and the program went on", size,
                                       line.empty() ? "" : " at " + line));
    return;
  }
  result.findings.push_back(
      {.kind = FindingKind::out_of_memory,
       .message = fmt::format("an allocation of {} was refused, where {}", size, limit_at(refusal, peak)),
       .buffer = Buffer{peak.gpu ? "device-tensors" : "block", refusal.bytes},
       .stack = refusal.stack,
       .program = refusal.place});
  if (refusal.place.pid != peak.processes[0].pid || 100 * refusal.moment.live_bytes < 99 * peak.live_bytes)
    result.at_refusal = refusal.moment;
}

void add_out_of_memory(const ProgramReport& seen, const Peak& peak, Result& result) {
  if (!seen.partial && failed_by_itself(seen) && seen.killed_for_memory != 0) {
    result.findings.push_back(peak_finding(FindingKind::out_of_memory,
                                           fmt::format("the kernel killed process {} for lack of memory, where the job "
                                                       "could have {}. At the peak, this line held the most",
                                                       seen.killed_for_memory, roughly_size(peak.limit_bytes)),
                                           peak, [](const PeakSite& site) { return site.bytes; }));
  } else if (seen.refusal) {
    add_refusal(seen, *seen.refusal, peak, result);
  }
}

void add_devices(const ProgramReport& seen, Result& result) {
  for (const DevicePeak& device : seen.device_peaks) {
    if (device.peak.live_bytes != 0) result.device_peaks.push_back(device.peak);
    if (device.refusal) add_refusal(seen, *device.refusal, device.peak, result);
  }
  std::ranges::stable_sort(result.device_peaks, std::greater(), &Peak::live_bytes);
  if (!result.device_peaks.empty())
    result.metrics.update(
        {{"device_peak_bytes", result.device_peaks[0].live_bytes},
         {"device_reserved_bytes",
          result.device_peaks[0].reserved_bytes != 0 ? Json(result.device_peaks[0].reserved_bytes) : Json()}});
  if (seen.pinned_bytes == 0) return;
  result.metrics.update({{"pinned_bytes", seen.pinned_bytes}, {"pinned_rounding_bytes", seen.pinned_rounding_bytes}});
  if (seen.pinned_bytes < kMiB) return;
  result.notes.push_back(fmt::format("pinned memory took up to {} of the host's", roughly_size(seen.pinned_bytes)));
  if (seen.pinned_rounding_bytes != 0)
    result.notes.back() += fmt::format(". {} of that is PyTorch rounding each block up to a power of two",
                                       roughly_size(seen.pinned_rounding_bytes));
}

void say_if_job_is_over(std::int64_t budget_bytes, const JobMemory& job, Result& result) {
  if (job.processes < 2 || std::cmp_less_equal(job.peak_bytes.value_or(0), budget_bytes)) return;
  result.summary =
      fmt::format("but the job took {}, which is over the budget", roughly_size(job.peak_bytes.value_or(0)));
  result.notes.emplace_back("--budget judges each process by itself, and --job-budget all of them together");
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

void account_for_resident_size(Peak& peak, Result& result) {
  std::int64_t& resident_bytes = peak.processes[0].resident_bytes;
  resident_bytes = std::max(resident_bytes, result.metrics.value("peak_resident_bytes", std::int64_t{0}));
  result.metrics["peak_resident_bytes"] = resident_bytes;
}

/// Those that lower another figure than the live peak.
void add_tradeoffs(const ProgramReport& seen, Result& result) {
  const auto add = [](const std::optional<Tradeoff>& tradeoff, Peak& peak) {
    if (tradeoff) peak.tradeoffs.push_back(*tradeoff);
  };
  add(prefetch_tradeoff(result, seen.prefetch_factor), result.peak.value());
  // The setting does nothing for the holes that small blocks leave.
  const std::optional<Tradeoff> of_malloc = allocator_tradeoff(result.peak.value());
  if (of_malloc && std::cmp_greater_equal(seen.freed_heap_bytes, of_malloc->bytes / 10 * 9))
    add(of_malloc, result.peak.value());
  for (Peak& peak : result.device_peaks) add(allocator_tradeoff(peak), peak);
}

}  // namespace

void judge_job_budget(std::int64_t budget_bytes, Result& result) {
  const std::int64_t bytes = result.metrics.value("peak_job_bytes", std::int64_t{0});
  if (!result.peak || bytes <= budget_bytes) return;
  const std::int64_t in_flight_bytes = result.metrics.value("in_flight_bytes", std::int64_t{0});
  std::string message =
      fmt::format("the job's peak of {} is {} over the job budget of {}. ", roughly_size(bytes),
                  roughly_size(bytes - budget_bytes), describe_size(static_cast<std::uint64_t>(budget_bytes)));
  if (in_flight_bytes >= bytes - budget_bytes)
    message += fmt::format(
        "{} of it was on its way between processes. If those are a DataLoader's batches, lower num_workers or "
        "prefetch_factor. ",
        roughly_size(in_flight_bytes));
  Finding finding = peak_finding(FindingKind::over_budget, message + "In the highest process, this line held the most",
                                 *result.peak, [](const PeakSite& site) { return site.bytes; });
  finding.buffer = Buffer{"processes", bytes};
  result.findings.push_back(std::move(finding));
}

void add_peak_findings(const ProgramRequest& asked, const ProgramReport& seen, Result& result) {
  if (!seen.peak || seen.watched_processes == 0) return;
  Peak& on_host = result.peak.emplace(*seen.peak);
  account_for_resident_size(on_host, result);
  add_out_of_memory(seen, on_host, result);
  add_devices(seen, result);
  add_tradeoffs(seen, result);
  const auto on_device =
      std::ranges::find_if(result.device_peaks, [&](const Peak& one) { return asked.is_for(one.gpu.value()); });
  if (asked.options.on_gpu && on_device == result.device_peaks.end()) return;
  Peak& peak = asked.options.on_gpu ? *on_device : on_host;
  peak.budget_bytes = asked.budget_bytes;
  if (asked.budget_bytes && peak.live_bytes > *asked.budget_bytes) {
    result.findings.push_back(
        peak_finding(FindingKind::over_budget,
                     fmt::format("the peak of {} is {} over the budget of {}. This line held the most",
                                 roughly_size(peak.live_bytes), roughly_size(peak.live_bytes - *asked.budget_bytes),
                                 describe_size(static_cast<std::uint64_t>(*asked.budget_bytes))),
                     peak, [](const PeakSite& site) { return site.bytes; }));
  }
  if (asked.budget_bytes && !asked.job_budget_bytes && !peak.gpu && peak.live_bytes <= *asked.budget_bytes)
    say_if_job_is_over(*asked.budget_bytes, seen.job, result);
  if (asked.baseline_peak) compare_with_baseline(asked, peak, result);
  if (asked.baseline_lacks_peak)
    result.notes.emplace_back("the baseline has no peak, so only its findings were compared");
  if (!asked.options.on_gpu && !result.device_peaks.empty() && (asked.budget_bytes || asked.baseline_peak))
    result.notes.push_back(fmt::format("the host's peak was judged; --device {} judges the device's",
                                       split(result.device_peaks[0].gpu.value(), ':')[0]));
  if (seen.missed_activations)
    result.notes.emplace_back(
        "no graph was seen to save a tensor. If this LibTorch binds its own calls, its activations count as tensors");
}

}  // namespace memprobe

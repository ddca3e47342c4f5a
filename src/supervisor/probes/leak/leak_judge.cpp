#include "supervisor/probes/leak/leak_judge.h"

#include <fmt/format.h>

#include <cmath>

#include "common/base/growth.h"
#include "common/base/numbers.h"
#include "supervisor/verdict/device_refusals.h"

namespace memprobe {
namespace {

double leak_rate(const Growth& growth) { return growth.trend == Trend::growing ? growth.per_call : 0; }

std::string rate_text(double per_call, const std::string& unit) {
  if (per_call >= 100 || per_call == std::round(per_call))
    return counted(static_cast<std::uint64_t>(std::llround(per_call)), unit) + " a call";
  return fmt::format("{:.3g} {}s a call", per_call, unit);
}

Finding heap_leak(double per_call, const LeakEvidence& seen, const std::vector<Stack>& stacks) {
  Finding finding{.kind = FindingKind::leak};
  std::string what = "on the heap";
  if (!seen.sites.empty()) {
    // An input that is kept explains the leak only when it is a good part of it.
    const auto largest = std::max_element(seen.sites.begin(), seen.sites.end(),
                                          [](const auto& a, const auto& b) { return a.bytes < b.bytes; });
    const auto site = 4 * seen.sites[0].bytes >= largest->bytes ? seen.sites.begin() : largest;
    if (!site->argument.empty()) {
      what = fmt::format("through a retained reference to the input {}", site->argument);
      finding.buffer = Buffer{site->argument};
    } else {
      what = fmt::format("{} in {} of {}", seen.sites.size() > 1 ? "on the heap, most of it" : "on the heap,",
                         site->tensor ? "tensor storage" : "blocks", describe_size(site->bytes / site->blocks));
      finding.buffer = Buffer{site->tensor ? "temporary" : "scratch", site->bytes / site->blocks};
      finding.stack = stacks.at(static_cast<std::size_t>(site - seen.sites.begin()));
    }
  }
  finding.message =
      fmt::format("leaked {} {}; still growing after {} calls", rate_text(per_call, "byte"), what, seen.calls);
  return finding;
}

Finding resource_leak(const std::string& name, const std::string& what, const LeakEvidence& seen) {
  return {.kind = FindingKind::leak,
          .message = fmt::format("leaked {}; still growing after {} calls", what, seen.calls),
          .buffer = Buffer{name}};
}

/// Adds the GPU's metrics and findings, and returns its bytes a call.
double judge_device(const DeviceLeakEvidence& device, const LeakEvidence& seen, double tolerance, Result& result) {
  const Growth allocated = growth_of(device.allocated_bytes, tolerance);
  const Growth driver = growth_of(device.driver_bytes, tolerance);
  const double driver_rate = device.driver_growth_is_ours ? leak_rate(driver) : 0;
  result.detectors.emplace_back(device.counts_storages ? "device-storages" : "device-allocator");
  if (device.counts_storages)
    result.notes.emplace_back(
        "the back end's allocator keeps no figures, so its tensors were counted, and not what it holds beside them");
  result.metrics.update({{"device_allocated_bytes", allocated.held},
                         {"device_cached_bytes", growth_of(device.cached_bytes).held},
                         {"device_driver_bytes", driver.held},
                         {"device_leaked_bytes_per_iteration", leak_rate(allocated) + driver_rate}});
  if (leak_rate(allocated) > 0)
    result.findings.push_back(resource_leak(
        "device-tensors",
        rate_text(allocated.per_call, "byte") + (device.has_driver ? " of GPU memory in tensors" : " of device memory"),
        seen));
  if (!device.has_driver) {
    result.metrics.erase("device_driver_bytes");
    return leak_rate(allocated);
  }
  if (driver_rate > 0) {
    result.findings.push_back(resource_leak(
        "device-driver", rate_text(driver_rate, "byte") + " of GPU memory outside LibTorch's allocator", seen));
  }
  if (driver.trend == Trend::level || driver_rate > 0) {
    result.detectors.emplace_back("driver-bytes");
  } else {
    result.notes.emplace_back(
        "the driver's count of GPU memory moved, but not with these calls, as when another process uses the GPU; a "
        "leak outside LibTorch's allocator could hide behind that");
  }
  return leak_rate(allocated) + driver_rate;
}

}  // namespace

void judge_leak(const Work& work, const Observation& observation, Result& result) {
  if (!std::holds_alternative<LeakEvidence>(observation.evidence)) return;
  const auto& asked = std::get<LeakRequest>(work);
  const auto& seen = std::get<LeakEvidence>(observation.evidence);
  const std::vector<Stack>& stacks = observation.leak_stacks;
  if (seen.device_error)
    return result.findings.push_back({.kind = FindingKind::device_error, .message = *seen.device_error});
  const double tolerance = static_cast<double>(asked.tolerance_bytes) / static_cast<double>(asked.iterations);
  const Growth heap = growth_of(seen.heap_bytes, tolerance);
  const double heap_rate = leak_rate(heap);
  const double descriptor_rate = leak_rate(growth_of(seen.descriptors));
  const double thread_rate = leak_rate(growth_of(seen.threads));
  // A growing heap maps more too, with its overheads and in steps, and every thread maps a stack.
  double mapped_rate = leak_rate(growth_of(seen.mapped_bytes, tolerance));
  const double untolerated_heap_rate = growth_of(seen.heap_bytes).per_call;
  if (thread_rate > 0 || (untolerated_heap_rate > 0 && mapped_rate < 4 * untolerated_heap_rate + 2048)) mapped_rate = 0;

  result.status = Status::pass;
  name_fallbacks(seen.cpu_fallbacks, result);
  result.detectors = {"live-bytes", "mappings", "file-descriptors", "threads"};
  const double device_rate = seen.device ? judge_device(*seen.device, seen, tolerance, result) : 0;
  if (device_rate > 0) mapped_rate = 0;  // device memory takes address space in the process too
  const double rate = heap_rate + mapped_rate + device_rate;
  const auto counted_calls = static_cast<double>(std::min(asked.iterations, seen.calls));
  const double growth_in_all = heap_rate * static_cast<double>(seen.calls);
  const std::int64_t cached_bytes = std::max<std::int64_t>(heap.held - std::llround(growth_in_all), 0);
  result.metrics.update({{"leaked_bytes", std::llround(rate * counted_calls)},
                         {"leaked_bytes_per_iteration", rate},
                         {"cached_bytes", cached_bytes},
                         {"rss_growth_bytes", seen.rss_growth_bytes},
                         {"leaked_descriptors_per_iteration", descriptor_rate},
                         {"leaked_threads_per_iteration", thread_rate},
                         {"iterations_run", seen.calls}});
  result.summary =
      fmt::format("{} calls, {} cached", seen.calls, describe_size(static_cast<std::uint64_t>(cached_bytes)));

  if (thread_rate > 0) result.findings.push_back(resource_leak("threads", rate_text(thread_rate, "thread"), seen));
  if (descriptor_rate > 0) {
    result.findings.push_back(resource_leak(
        "file-descriptors",
        fmt::format("{}, the latest for {}", rate_text(descriptor_rate, "file descriptor"), seen.newest_descriptor),
        seen));
  }
  if (mapped_rate > 0)
    result.findings.push_back(resource_leak("mappings", rate_text(mapped_rate, "byte") + " in memory mappings", seen));
  if (heap_rate > 0) result.findings.push_back(heap_leak(heap_rate, seen, stacks));

  if (heap.trend == Trend::unclear)
    result.notes.emplace_back("the heap grew late in the run, but not steadily; more --iterations would settle it");
  if (!seen.retained_input.empty() && result.findings.empty()) {
    result.notes.push_back(fmt::format(
        "it holds on to the input {} after the call, but to a bounded number of them, so that counts as a cache",
        seen.retained_input));
  }
  if (seen.calls < asked.iterations && result.findings.empty()) {
    result.notes.push_back(
        fmt::format("there was time or memory for {} of the {} iterations", seen.calls, asked.iterations));
  }
  if (seen.thrown && seen.throwing_calls == seen.calls) {
    result.status = Status::rejected;
    result.reason = seen.thrown->message;
  }
  if (seen.thrown && (seen.throwing_calls < seen.calls || !result.findings.empty())) {
    result.notes.push_back(fmt::format("{} of the calls threw: {}", seen.throwing_calls, seen.thrown->message));
  }
}

}  // namespace memprobe

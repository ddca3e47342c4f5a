#include "supervisor/probes/run/job_findings.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "common/base/numbers.h"
#include "supervisor/verdict/fingerprint.h"
#include "supervisor/verdict/frames.h"

namespace memprobe {
namespace {

/// It lies at the line that had made most of what the process copied.
Finding copying_by(const Copier& copier) {
  std::map<std::string, std::int64_t> by_line;
  for (const SiteShare& site : copier.sites) by_line[users_line(site.python_stack)] += site.bytes;
  const SiteShare& site = *std::ranges::max_element(copier.sites, {}, [&](const SiteShare& one) {
    return std::pair(by_line[users_line(one.python_stack)], one.bytes);
  });
  return {.kind = FindingKind::copy_on_write,
          .stack = site.stack,
          .program = ProgramPlace{.python_stack = site.python_stack, .pid = copier.pid, .rank = copier.rank}};
}

void add_copying(const std::vector<Copier>& copiers, std::vector<Finding>& findings) {
  std::map<std::string, std::pair<Finding, Words>> causes;
  for (const Copier& copier : copiers) {
    const Finding finding = copying_by(copier);
    causes.try_emplace(fingerprint(finding), finding, Words())
        .first->second.second.push_back(roughly_size(copier.bytes));
  }
  for (auto& [cause, found] : causes) {
    auto& [finding, sizes] = found;
    finding.message = fmt::format(
        "{} steadily copied inherited memory ({}){}. Reading a Python object changes its reference count, which copies "
        "its page. Keep such data in a NumPy array, a tensor or an Arrow table, and not in a list or dict of objects",
        counted(sizes.size(), "forked process", "forked processes"), first_few(sizes, 8),
        users_line(finding.program->python_stack).empty() ? "" : ", most of it made by this line");
    findings.push_back(std::move(finding));
  }
}

std::string roughly_time(double seconds) {
  const auto in = [&](double unit, const char* name) {
    return counted(static_cast<std::size_t>(std::llround(seconds / unit)), name);
  };
  if (seconds < 120) return in(1, "second");
  if (seconds < 7200) return in(60, "minute");
  return seconds < 172'800 ? in(3600, "hour") : in(86'400, "day");
}

/// The rate is that of the fastest process, which may be its rate on a GPU.
void add_time_left(const JobMemory& job, Result& result) {
  const double rate = result.metrics.value("leaked_bytes_per_second", 0.0);
  if (rate <= 0 || job.free_bytes == 0 || result.metrics.value("device_leaked_bytes", 0.0) != 0) return;
  const auto free_bytes = static_cast<double>(job.free_bytes);
  result.notes.push_back(fmt::format("at that rate, the {} that the machine or its cgroup had left would last about {}",
                                     roughly_size(free_bytes), roughly_time(free_bytes / rate)));
}

void add_peaks(const ProgramReport& seen, Json& metrics) {
  std::int64_t resident_bytes = 0;
  for (const ProcessBytes resident : {seen.resident_at_exit, seen.job.highest_resident})
    resident_bytes = std::max(resident_bytes, resident.pid() == seen.peak_live.pid() ? resident.bytes() : 0);
  if (seen.peak_live.bytes() != 0) metrics["peak_live_bytes"] = seen.peak_live.bytes();
  if (resident_bytes != 0) metrics["peak_resident_bytes"] = resident_bytes;
}

}  // namespace

void add_job_findings(const ProgramReport& seen, Result& result) {
  /// Few programs have this many open for any other reason than kept batches.
  constexpr std::uint64_t kManyDescriptors = 256;
  const JobMemory& job = seen.job;
  const bool leaks = std::ranges::count(result.findings, FindingKind::leak, &Finding::kind) != 0;
  const auto is_near = [](std::uint64_t used, std::uint64_t limit) { return limit != 0 && 2 * used > limit; };
  const bool near_limit =
      is_near(job.shared_bytes, job.shared_limit_bytes) || is_near(job.descriptors, job.descriptor_limit);
  if (leaks && !near_limit && !seen.shortage) add_time_left(job, result);
  add_copying(seen.copiers, result.findings);
  add_peaks(seen, result.metrics);
  if (const std::optional<PresentMemory>& now = seen.present) {
    result.metrics.update({{"live_bytes", now->live.bytes()},
                           {"resident_bytes", now->resident_bytes},
                           {"limit_bytes", now->limit_bytes}});
    if (job.latest_bytes) result.metrics["job_bytes"] = *job.latest_bytes;
  }
  result.curves.job = job.curve;
  result.curves.processes = std::max(seen.watched_processes, job.processes);
  result.curves.job_processes = job.processes;
  if (job.descriptors == 0) return;
  result.metrics.update({{"shared_bytes", job.shared_bytes}, {"descriptors", job.descriptors}});
  if (job.peak_bytes)
    result.metrics.update({{"peak_job_bytes", *job.peak_bytes},
                           {"copied_bytes", job.copied_bytes},
                           {"in_flight_bytes", job.in_flight_bytes}});
  if (!near_limit && !(leaks && job.shared_bytes != 0 && job.descriptors >= kManyDescriptors)) return;
  result.notes.push_back(fmt::format(
      "the job held up to {} of shared memory, where /dev/shm has {}, and one process {} descriptors, where ulimit -n "
      "allows {}. A batch from a DataLoader worker takes both for as long as any part of it is kept",
      roughly_size(job.shared_bytes), roughly_size(job.shared_limit_bytes), job.descriptors, job.descriptor_limit));
}

}  // namespace memprobe

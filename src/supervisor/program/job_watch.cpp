#include "supervisor/program/job_watch.h"

#include <algorithm>
#include <ctime>
#include <set>

#include "common/base/files.h"
#include "common/base/text.h"
#include "supervisor/program/job_processes.h"

namespace memprobe {
namespace {

constexpr std::size_t kMostFamilies = 64;
constexpr std::size_t kMostEndedProcesses = 32;

/// When there are too many, each other one of the earlier half goes, so the recent past keeps its detail.
void append(JobReadings& readings, const JobReading& reading) {
  const std::size_t count = readings.size();
  if (count >= 2 &&
      reading.seconds - readings[count - 2].seconds < (reading.seconds - readings[0].seconds) / kMaxMemorySpans)
    readings.pop_back();
  readings.push_back(reading);
  if (readings.size() < 2 * kMaxMemorySpans) return;
  std::size_t position = 0;
  std::erase_if(readings, [&](const JobReading&) { return position++ % 2 == 1 && position < kMaxMemorySpans; });
}

/// Of those that have ended, the latest are kept if they grew.
void forget_ended(std::map<int, WatchedProcess>& processes, double seconds) {
  std::set<double> ends;
  std::erase_if(processes, [&](const auto& entry) {
    const JobReadings& readings = entry.second.readings;
    if (readings.back().seconds == seconds) return false;
    if (std::ranges::max(readings, {}, &JobReading::bytes).bytes - readings[0].bytes <= kLeastRiseOfProcessBytes)
      return true;
    ends.insert(readings.back().seconds);
    return false;
  });
  if (ends.size() > kMostEndedProcesses)
    std::erase_if(processes, [&](const auto& entry) { return entry.second.readings.back().seconds == *ends.begin(); });
}

}  // namespace

void JobWatch::read_if_due(const std::function<std::vector<pid_t>()>& list_processes) {
  constexpr double kGapPerCost = 20;
  constexpr double kMostReadingsPerRun = 1000;
  if (Clock::now() < due_) return;
  const std::clock_t began = std::clock();
  const double seconds = seconds_since(started_);
  std::map<std::uint32_t, std::int64_t> counts;
  for (const pid_t pid : list_processes()) {
    const auto bytes = static_cast<std::int64_t>(keyed_number(process_file(pid, "status"), "RssAnon").value_or(0));
    if (bytes == 0) continue;
    WatchedProcess& process = history_.processes[pid];
    if (process.readings.size() < 2) process.name = trim(process_file(pid, "comm"));
    if (process.birthplace == 0) process.birthplace = birthplace_of_(pid);
    append(process.readings, {seconds, bytes, 1});
    ++counts[process.birthplace];
  }
  forget_ended(history_.processes, seconds);
  std::map<std::uint32_t, Family>& families = history_.families;
  if (families.size() >= kMostFamilies)
    std::erase_if(families, [&](const auto& entry) { return !counts.contains(entry.first); });
  for (const auto& [birthplace, count] : counts) {
    if (families.size() < kMostFamilies) families.try_emplace(birthplace, Family{{JobReading()}});
  }
  for (auto& [birthplace, family] : families) append(family.readings, {seconds, 0, counts[birthplace]});
  const double cost = static_cast<double>(std::clock() - began) / CLOCKS_PER_SEC;
  due_ = seconds_from_now(std::max(kGapPerCost * cost, seconds / kMostReadingsPerRun));
}

void JobWatch::add_measures(const std::vector<AnonymousPages>& processes, std::int64_t shared_bytes,
                            std::int64_t segments, const std::vector<NamedSegment>& closed) {
  std::map<std::uint32_t, JobReading> sums;
  for (const AnonymousPages& pages : processes) {
    if (pages.private_bytes <= 0) continue;
    JobReading& sum = sums[birthplace_of_(pages.pid)];
    sum = {0, sum.bytes + pages.private_bytes, sum.count + 1};
  }
  for (auto& [birthplace, family] : history_.families) {
    const JobReading& sum = sums[birthplace];
    if (sum.count != 0 && sum.count >= family.measured.count) family.measured = sum;
  }
  append(history_.shared_memory, {seconds_since(started_), shared_bytes, segments});
  JobReading left{seconds_since(started_), 0, std::ssize(closed)};
  for (const NamedSegment& one : closed) left.bytes += static_cast<std::int64_t>(one.bytes);
  append(history_.closed_segments, left);
  if (!closed.empty()) history_.birthplace_of_closed = closed[closed.size() / 2].birthplace;
}

}  // namespace memprobe

#include "supervisor/verdict/growth/job_trend.h"

#include <algorithm>
#include <optional>

namespace memprobe {
namespace {

/// A pool may start a few workers one by one, and they may have many batches in flight.
constexpr std::int64_t kLeastPilingProcesses = 4;
constexpr std::int64_t kLeastPilingSegments = 100;
constexpr std::int64_t kLeastPilingClosedSegments = 16;

/// The readings are fewer than the spans. A rise between two is spread evenly, and a fall comes at the later.
Levels at_spans(const JobReadings& readings, const Course& course, std::int64_t JobReading::*figure) {
  Levels levels;
  for (const MemorySpan& span : course.history.spans) {
    const auto next = std::ranges::upper_bound(readings, span.seconds, {}, &JobReading::seconds);
    const JobReading last = next == readings.begin() ? JobReading() : *std::prev(next);
    const bool rises = next != readings.begin() && next != readings.end() && (*next).*figure > last.*figure;
    const double part = rises ? (span.seconds - last.seconds) / (next->seconds - last.seconds) : 0;
    levels.push_back(last.*figure + (rises ? scaled((*next).*figure - last.*figure, part) : 0));
  }
  return levels;
}

struct Rule {
  GrowthRule name;
  std::int64_t least_bytes;
  std::int64_t least_count;
};

/// Over the longest stretch that shows one, and that the readings cover.
std::optional<JobRise> rise_in(const JobReadings& readings, const Course& course, Rule rule) {
  if (readings.size() < Stretch::kWindows) return std::nullopt;
  const Levels bytes = at_spans(readings, course, &JobReading::bytes);
  const Levels counts = at_spans(readings, course, &JobReading::count);
  for (const auto& [stretch, unused] : course.stretches_to_judge()) {
    if (readings[0].seconds > course.history.spans[stretch.begin].seconds || course.is_new_work_in(stretch)) continue;
    const std::int64_t count = counts[stretch.end - 1] - least_in(counts, stretch);
    const std::int64_t rise = steady_rise(bytes, stretch);
    if (rise > rule.least_bytes && count >= rule.least_count &&
        (rule.least_count == 0 || steady_rise(counts, stretch) > 0))
      return JobRise{.rise = course.rise_over(stretch, rise, rule.name), .count = count};
  }
  return std::nullopt;
}

}  // namespace

std::vector<JobRise> rises_in_job(const JobHistory& job, const MemoryHistory& leader, std::int64_t tolerance_bytes) {
  const Course course(leader);
  const std::int64_t least_bytes = std::max(tolerance_bytes, kLeastRiseOfProcessBytes);
  std::vector<JobRise> rises;
  for (const auto& [birthplace, family] : job.families) {
    JobReadings readings = family.readings;
    for (JobReading& one : readings)
      one.bytes = one.count * family.measured.bytes / std::max<std::int64_t>(family.measured.count, 1);
    if (const auto rise =
            rise_in(readings, course, {GrowthRule::piling_processes, tolerance_bytes, kLeastPilingProcesses}))
      rises.emplace_back(*rise).birthplace = birthplace;
  }
  for (const auto& [pid, process] : job.processes) {
    if (const auto rise = rise_in(process.readings, course, {GrowthRule::growing_helper, least_bytes, 0}))
      rises.push_back({rise->rise, process.birthplace, pid});
  }
  if (const auto closed = rise_in(job.closed_segments, course,
                                  {GrowthRule::piling_segments, tolerance_bytes, kLeastPilingClosedSegments})) {
    rises.emplace_back(*closed).birthplace = job.birthplace_of_closed;
  } else if (const auto open =
                 rise_in(job.shared_memory, course, {GrowthRule::piling_segments, least_bytes, kLeastPilingSegments})) {
    rises.push_back(*open);
  }
  return rises;
}

}  // namespace memprobe

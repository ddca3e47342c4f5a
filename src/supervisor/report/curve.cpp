#include "supervisor/report/curve.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <functional>

#include "common/base/numbers.h"

namespace memprobe {
namespace {

constexpr std::size_t kMaxBars = 32;
constexpr std::array kBars{"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
/// The bars span at least this, so that a few bytes do not look like a steep rise.
constexpr std::int64_t kLeastRangeBytes = 2 << 20;

struct BarLine {
  const char* name;
  std::string whose;
  std::vector<std::int64_t> levels;
};

/// Each is the least of the points that it stands for.
template <typename Bytes>
std::vector<std::int64_t> bar_levels(const std::vector<MemoryPoint>& curve, Bytes bytes) {
  std::vector<std::int64_t> levels(std::min(curve.size(), kMaxBars), INT64_MAX);
  for (std::size_t i = 0; i < curve.size(); ++i) {
    std::int64_t& level = levels[i * levels.size() / curve.size()];
    level = std::min(level, std::max<std::int64_t>(std::invoke(bytes, curve[i]), 0));
  }
  return levels;
}

/// The job is read less often than the process reports, and takes at least what that one has.
std::int64_t job_bytes_at(const std::vector<JobPoint>& curve, const MemoryPoint& point) {
  const auto later = std::ranges::upper_bound(curve, point.seconds, {}, &JobPoint::seconds);
  return std::max((later == curve.begin() ? later : later - 1)->bytes, point.resident_bytes);
}

}  // namespace

Words curve_lines(const MemoryCurves& curves) {
  if (curves.process.size() < 2) return {};
  std::vector<BarLine> all{{"live", curves.process_name, bar_levels(curves.process, &MemoryPoint::live_bytes)},
                           {"resident", curves.process_name, bar_levels(curves.process, &MemoryPoint::resident_bytes)}};
  if (curves.processes > 1 && !curves.job.empty()) {
    all.push_back({"job", "all its processes", bar_levels(curves.process, [&](const MemoryPoint& point) {
                     return job_bytes_at(curves.job, point);
                   })});
  }
  const auto range_of = [](const BarLine& line) {
    return std::ranges::max(line.levels) - std::ranges::min(line.levels);
  };
  Words lines;
  for (const BarLine& line : all) {
    const std::int64_t range = std::max({range_of(all[0]), range_of(all[1]), range_of(line), kLeastRangeBytes}) + 1;
    const std::int64_t least = std::ranges::min(line.levels);
    std::string bars;
    for (const std::int64_t level : line.levels)
      bars += kBars.at(static_cast<std::size_t>((level - least) * 8 / range));
    lines.push_back(fmt::format("{:8}  {}  from {} to {} in {}", line.name, bars, roughly_size(line.levels.front()),
                                roughly_size(line.levels.back()), line.whose));
  }
  return lines;
}

}  // namespace memprobe

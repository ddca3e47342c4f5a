#include "supervisor/report/curve.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "common/base/numbers.h"

namespace memprobe {
namespace {

constexpr std::size_t kMaxBars = 32;
constexpr std::array kBars{"▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
/// The bars span at least this, so that a few bytes do not look like a steep rise.
constexpr std::int64_t kLeastRangeBytes = 2 << 20;

/// Each is the least of the points that it stands for.
std::vector<std::int64_t> bar_levels(const std::vector<MemoryPoint>& curve, std::int64_t MemoryPoint::*bytes) {
  std::vector<std::int64_t> levels(std::min(curve.size(), kMaxBars), INT64_MAX);
  for (std::size_t i = 0; i < curve.size(); ++i) {
    std::int64_t& level = levels[i * levels.size() / curve.size()];
    level = std::min(level, std::max<std::int64_t>(curve[i].*bytes, 0));
  }
  return levels;
}

}  // namespace

Words curve_lines(const std::vector<MemoryPoint>& curve) {
  if (curve.size() < 2) return {};
  const auto live = bar_levels(curve, &MemoryPoint::live_bytes);
  const auto resident = bar_levels(curve, &MemoryPoint::resident_bytes);
  const auto range_of = [](const auto& levels) { return std::ranges::max(levels) - std::ranges::min(levels); };
  const std::int64_t range = std::max({range_of(live), range_of(resident), kLeastRangeBytes}) + 1;
  Words lines;
  for (const auto& [name, levels] : {std::pair{"live", live}, {"resident", resident}}) {
    const std::int64_t least = std::ranges::min(levels);
    std::string bars;
    for (const std::int64_t level : levels) bars += kBars.at(static_cast<std::size_t>((level - least) * 8 / range));
    lines.push_back(fmt::format("{:8}  {}  {} to {}", name, bars, roughly_size(static_cast<double>(levels.front())),
                                roughly_size(static_cast<double>(levels.back()))));
  }
  return lines;
}

}  // namespace memprobe

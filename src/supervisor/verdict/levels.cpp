#include "supervisor/verdict/levels.h"

#include <algorithm>
#include <numeric>
#include <tuple>
#include <utility>

namespace memprobe {
namespace {

/// At each span, the level that it never fell below again.
Levels floor_of(const Levels& levels, std::size_t end) {
  Levels floor(levels.data(), levels.data() + end);
  std::partial_sum(floor.rbegin(), floor.rend(), floor.rbegin(), [](auto a, auto b) { return std::min(a, b); });
  return floor;
}

}  // namespace

void leave_out_lone_step(const Levels& site, Levels& live) {
  std::size_t at = 0;
  std::int64_t step = 0;
  for (std::size_t i = 1; i < site.size(); ++i) {
    if (site[i] - site[i - 1] > step) std::tie(at, step) = std::pair(i, site[i] - site[i - 1]);
  }
  if (step < kWellSampledBytes || 4 * step < 3 * (std::ranges::max(site) - std::ranges::min(site))) return;
  // Bytes that only passed from another site to this one made no step in all.
  step = std::clamp<std::int64_t>(live[at] - live[at - 1], 0, step);
  for (std::size_t i = at; i < site.size(); ++i) live[i] -= std::clamp<std::int64_t>(site[i] - site[at - 1], 0, step);
}

void leave_out_sawtooth(Levels& site, Levels& live, std::size_t end) {
  const Levels floor = floor_of(site, end);
  std::int64_t tooth = 0;
  for (std::size_t i = 0; i < end; ++i) tooth = std::max(tooth, site[i] - floor[i]);
  if (tooth < kWellSampledBytes) return;
  std::size_t trough = end - 1;
  while (2 * (site[trough] - floor[trough]) < tooth) --trough;
  while (site[trough] != floor[trough]) ++trough;
  // The spans may have missed the top and the foot of the earlier teeth, so the last may be somewhat higher.
  const std::int64_t foot = site[trough];
  for (std::size_t i = 0; i < site.size(); ++i) {
    const std::int64_t kept = i <= trough ? floor[i] : std::max(std::min(foot, site[i]), site[i] - tooth - tooth / 4);
    live[i] -= std::exchange(site[i], kept) - kept;
  }
}

std::int64_t late_climb(const Levels& site, std::size_t end) {
  const Levels floor = floor_of(site, end);
  // Smaller changes are the sampling's.
  const std::int64_t least_step = (floor.back() - floor.front()) / static_cast<std::int64_t>(4 * end);
  std::vector<std::size_t> steps;
  for (std::size_t i = 1; i < end; ++i) {
    if (floor[i] - floor[i - 1] > least_step) steps.push_back(i);
  }
  // One step may fall into two spans.
  if (steps.size() < 2 || steps.back() - steps.front() < 2) return 0;
  const std::size_t last = steps.back();
  const std::size_t gap = (last - steps.front() + steps.size() - 2) / (steps.size() - 1);
  if (2 * (end - 1 - last) > 3 * gap) return 0;
  return floor.back() - floor[std::min(end * 3 / 4, last - 1)];
}

}  // namespace memprobe

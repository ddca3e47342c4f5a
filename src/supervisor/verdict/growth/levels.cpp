#include "supervisor/verdict/growth/levels.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace memprobe {
namespace {

/// An increase of more than this many times the usual one holds a step.
constexpr double kStepPerUsualIncrease = 2;
/// No increase of a steady rise is below this share of the usual one.
constexpr double kLeastShareOfSteadyIncrease = 0.5;
/// A rise has slowed down where it was this many times as fast before.
constexpr double kSlowingFactor = 1.5;
/// Within its last window, a rise that goes on gains at least this share of the usual increase. At the full rate it
/// would gain three quarters.
constexpr double kLeastShareInLastWindow = 0.375;
/// A start is faster than the rest from this factor on.
constexpr double kFasterStartFactor = 4.0 / 3;

/// At each span, the level that it never fell below again.
Levels floor_of(const Levels& levels, std::size_t end) {
  Levels floor(levels.data(), levels.data() + end);
  std::partial_sum(floor.rbegin(), floor.rend(), floor.rbegin(), [](auto a, auto b) { return std::min(a, b); });
  return floor;
}

bool is_even(const Increases& increases) {
  return std::ranges::min(increases.bytes) >= scaled(increases.usual() + 1, kLeastShareOfSteadyIncrease);
}

bool is_slowing_down(const Increases& increases) {
  const auto [first, second, third] = increases.bytes;
  return first > scaled(second, kSlowingFactor) && second > scaled(third, kSlowingFactor);
}

bool has_stopped(const Levels& levels, Stretch stretch, const Increases& increases) {
  const Stretch last = stretch.last_window();
  return least_in(levels, last.last_window()) - least_in(levels, last) <=
         scaled(increases.usual() - 1, kLeastShareInLastWindow);
}

}  // namespace

std::int64_t least_in(const Levels& levels, Stretch stretch) {
  return *std::min_element(levels.data() + stretch.begin, levels.data() + stretch.end);
}

Increases::Increases(const Levels& levels, Stretch stretch) {
  for (std::size_t i = 0; i < bytes.size(); ++i)
    bytes.at(i) = least_in(levels, stretch.window(i + 1)) - least_in(levels, stretch.window(i));
}

std::int64_t Increases::usual() const {
  auto sorted = bytes;
  std::ranges::sort(sorted);
  const auto [least, middle, most] = sorted;
  return most > scaled(middle, kStepPerUsualIncrease) ? (least + middle) / 2
                                                      : (least + middle + most) / std::ssize(bytes);
}

bool Increases::starts_with_a_step() const { return bytes[0] > scaled(usual(), kStepPerUsualIncrease); }

bool was_as_high_before(const Levels& levels, Stretch stretch, std::size_t since) {
  const std::size_t width = stretch.last_window().size();
  for (std::size_t end = stretch.begin; end >= since + width; end -= width) {
    if (least_in(levels, {end - width, end}) >= least_in(levels, stretch.window(2))) return true;
  }
  return false;
}

bool keeps_growing(const Levels& site, Stretch stretch) {
  const std::int64_t usual = Increases(site, stretch).usual();
  if (usual <= 0) return false;
  const Stretch before = stretch.preceding();
  const std::int64_t earlier = before.size() == stretch.size() ? Increases(site, before).usual() : 0;
  const bool was_faster_before = earlier > scaled(usual, kSlowingFactor) + kWellSampledBytes / 2;
  return !was_faster_before && !was_as_high_before(site, stretch, 0);
}

std::int64_t steady_rise(const Levels& levels, Stretch stretch) {
  const Increases increases(levels, stretch);
  const bool is_steady = increases.usual() > 0 && is_even(increases) && !is_slowing_down(increases) &&
                         !has_stopped(levels, stretch, increases) &&
                         !was_as_high_before(levels, stretch, stretch.preceding().begin);
  if (!is_steady) return 0;
  // A rise that began within the stretch would otherwise be given more than it ever had.
  const std::int64_t gained =
      *std::max_element(levels.data() + stretch.begin, levels.data() + stretch.end) - least_in(levels, stretch);
  return std::min(increases.rise(), gained + gained / static_cast<std::int64_t>(stretch.size() - 1));
}

Stretch after_faster_start(const Levels& levels, Stretch stretch) {
  for (Stretch rest = stretch; rest.begin <= stretch.window(1).begin; ++rest.begin) {
    const auto [first, second, third] = Increases(levels, rest).bytes;
    if (first <= scaled(std::max(second, third), kFasterStartFactor))
      return steady_rise(levels, rest) > 0 ? rest : stretch;
  }
  return stretch;
}

std::int64_t doubling_rise(const Levels& site, Stretch run) {
  /// It is asked about at the end, and at a half and a quarter of the run, and must have grown by this each time.
  constexpr double kLeastGrowthFactor = 1.5;
  constexpr std::size_t kPartsOfEarliestEnd = 8;
  constexpr std::size_t kPartsOfLevel = 16;
  /// A doubling gains half of what it then holds, in one step.
  constexpr double kLeastShareOfStep = 0.3;
  const auto level_at = [&](std::size_t end) {
    return least_in(site, {end - std::max<std::size_t>(end / kPartsOfLevel, 1), end});
  };
  for (std::size_t end = run.end; end > run.end / kPartsOfEarliestEnd; end /= 2) {
    if (level_at(end / 2) <= 0 || level_at(end) < scaled(level_at(end / 2), kLeastGrowthFactor)) return 0;
  }
  std::int64_t largest_step = 0;
  for (std::size_t i = run.end / 2; i < run.end; ++i) largest_step = std::max(largest_step, site[i] - site[i - 1]);
  return largest_step >= scaled(level_at(run.end), kLeastShareOfStep) ? level_at(run.end) : 0;
}

std::int64_t late_climb(const Levels& site, std::size_t end) {
  /// A change below this share of the mean gain of a span is the sampling's.
  constexpr double kLeastShareOfMeanGain = 0.25;
  /// Steps have ended once this many of their usual gaps have passed without one.
  constexpr double kGapsUntilEnded = 1.5;
  const Levels floor = floor_of(site, end);
  const std::int64_t least_step =
      scaled(floor.back() - floor.front(), kLeastShareOfMeanGain) / static_cast<std::int64_t>(end);
  std::vector<std::size_t> steps;
  for (std::size_t i = 1; i < end; ++i) {
    if (floor[i] - floor[i - 1] > least_step) steps.push_back(i);
  }
  // One step may fall into two spans.
  if (steps.size() < 2 || steps.back() - steps.front() < 2) return 0;
  const std::size_t last = steps.back();
  const std::size_t gap = (last - steps.front() + steps.size() - 2) / (steps.size() - 1);
  if (static_cast<double>(end - 1 - last) > kGapsUntilEnded * static_cast<double>(gap)) return 0;
  return floor.back() - floor[std::min(Stretch{0, end}.last_window().begin, last - 1)];
}

std::int64_t cached_bytes(const Levels& site, Stretch last) {
  constexpr std::size_t kLeastRises = 4;
  /// It has gained this share of it before the last quarter of the run.
  constexpr double kLeastEarlyShare = 0.5;
  // Counts the levels that it reached and never left again.
  const std::int64_t held = least_in(site, last);
  std::int64_t floor = held;
  std::size_t rises = 0;
  for (std::size_t i = last.begin; i-- > 0;) {
    rises += site[i] < floor ? 1 : 0;
    floor = std::min(floor, site[i]);
  }
  const std::int64_t early = least_in(site, Stretch{0, last.end}.last_window()) - floor;
  return rises >= kLeastRises && early >= scaled(held - floor, kLeastEarlyShare) ? held - floor : 0;
}

void leave_out_lone_step(const Levels& site, Levels& live) {
  /// Of all that the site's level ever changes.
  constexpr double kLeastShareOfLoneStep = 0.75;
  std::size_t at = 0;
  std::int64_t step = 0;
  for (std::size_t i = 1; i < site.size(); ++i) {
    if (site[i] - site[i - 1] > step) std::tie(at, step) = std::pair(i, site[i] - site[i - 1]);
  }
  if (step < kWellSampledBytes || step < scaled(std::ranges::max(site) - std::ranges::min(site), kLeastShareOfLoneStep))
    return;
  // Bytes that only passed from another site to this one made no step in all.
  step = std::clamp<std::int64_t>(live[at] - live[at - 1], 0, step);
  for (std::size_t i = at; i < site.size(); ++i) live[i] -= std::clamp<std::int64_t>(site[i] - site[at - 1], 0, step);
}

void leave_out_sawtooth(Levels& site, Levels& live, std::size_t end) {
  /// The spans may have missed the top and the foot of the earlier teeth, so the last may be this much higher.
  constexpr double kMostLastTooth = 1.25;
  const Levels floor = floor_of(site, end);
  std::int64_t tooth = 0;
  for (std::size_t i = 0; i < end; ++i) tooth = std::max(tooth, site[i] - floor[i]);
  if (tooth < kWellSampledBytes) return;
  std::size_t trough = end - 1;
  while (2 * (site[trough] - floor[trough]) < tooth) --trough;
  while (site[trough] != floor[trough]) ++trough;
  const std::int64_t foot = site[trough];
  for (std::size_t i = 0; i < site.size(); ++i) {
    const std::int64_t kept =
        i <= trough ? floor[i] : std::max(std::min(foot, site[i]), site[i] - scaled(tooth, kMostLastTooth));
    live[i] -= std::exchange(site[i], kept) - kept;
  }
}

}  // namespace memprobe

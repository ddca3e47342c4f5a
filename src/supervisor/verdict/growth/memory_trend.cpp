#include "supervisor/verdict/growth/memory_trend.h"

#include <algorithm>
#include <numeric>

namespace memprobe {
namespace {

/// A smaller rise of live bytes is lost in the ups and downs of an interpreter's own tables.
constexpr std::int64_t kLeastRiseBytes = 8 << 10;
/// Several things that each happen once can add up to an even slope, so growing sites must explain this share of a
/// rise. And the total must show this share of what a site that doubles holds.
constexpr double kLeastExplainedShare = 0.25;
/// Work at the end of a run, such as an evaluation, may gather some results.
constexpr std::int64_t kLeastLateBytes = 16 << 20;
/// A healthy allocator takes up to about this much while it settles.
constexpr std::int64_t kLeastFragmentationBytes = 32 << 20;
/// The gaps between the blocks of a large leak go away with that leak, so fragmentation is this many times any leak.
constexpr double kLeastFragmentationPerLeak = 4;
/// One cause explains a rise of resident memory if it has this share of it.
constexpr double kShareOfCause = 0.5;

/// Each function applies one rule, and writes what it finds into the trend.
class TrendFinder {
 public:
  TrendFinder(const MemoryHistory& history, std::int64_t tolerance_bytes)
      : course_(history), tolerance_bytes_(tolerance_bytes) {}

  [[nodiscard]] MemoryTrend find() const {
    MemoryTrend trend{.long_enough = course_.is_long_enough()};
    if (!trend.long_enough) return trend;
    const auto has_leak = [&] { return trend.live && trend.live->bytes > tolerance_bytes_; };
    for (const RuledStretch& candidate : course_.stretches_to_judge()) {
      if (!has_leak()) look_at_live_bytes(candidate, trend);
      if (!trend.fragmented && !trend.unaccounted && trend.filling.empty())
        look_at_resident_bytes(candidate.stretch, trend);
    }
    if (!has_leak()) look_for_doubling(trend);
    for (const std::size_t end : {course_.size(), course_.size() - kSpansOfExit}) {
      if (trend.climbing.empty() && end <= course_.end_of_main_work()) look_for_late_climb(end, trend);
    }
    if (has_leak()) {
      trend.unclear.reset();
      trend.climbing.clear();
    }
    for (const std::size_t end : {course_.size(), course_.size() - kSpansOfExit}) {
      if (!trend.late && !has_leak()) look_at_late_work({course_.end_of_main_work(), end}, trend);
    }
    if (!has_leak() && !trend.unclear) look_at_last_gains(trend);
    trend.cached = cached_beside(trend);
    return trend;
  }

 private:
  void look_at_live_bytes(RuledStretch candidate, MemoryTrend& trend) const {
    const Stretch stretch = candidate.stretch;
    const bool is_new_work = course_.is_new_work_in(stretch);
    const std::int64_t bytes = steady_rise(is_new_work ? course_.kept : course_.gradual, stretch);
    if (bytes < kLeastRiseBytes || (trend.live && bytes <= tolerance_bytes_) || course_.was_loading(stretch, bytes))
      return;
    if (is_new_work) {
      if (trend.unclear || bytes <= tolerance_bytes_ || stretch.end != course_.size()) return;
      trend.unclear = course_.rise_over(stretch, bytes, GrowthRule::rise_in_new_work).basis;
      trend.climbing = course_.sites_growing_in(stretch);
      return;
    }
    SiteBytes growing = course_.sites_growing_in(stretch);
    if (bytes > kWellSampledBytes && total_of(growing) < scaled(bytes, kLeastExplainedShare)) return;
    const Stretch own = after_faster_start(course_.gradual, stretch);
    SiteBytes own_growing = course_.sites_growing_in(own);
    trend.live = course_.rise_over(own, steady_rise(course_.gradual, own), candidate.rule);
    trend.growing = std::move(own_growing.empty() ? growing : own_growing);
  }

  void look_for_doubling(MemoryTrend& trend) const {
    const Stretch run{0, course_.size()};
    const std::int64_t in_all =
        least_in(course_.live, run.last_window().last_window()) - least_in(course_.live, run.window(1));
    for (const auto& [id, site] : course_.history.sites) {
      const std::int64_t bytes = doubling_rise(site.least_bytes, run);
      if (is_unfilled(site.kind) || bytes < std::max(kWellSampledBytes, trend.live.value_or(Rise{}).bytes) ||
          in_all < scaled(bytes, kLeastExplainedShare) || course_.was_loading(run, bytes))
        continue;
      trend.live = course_.rise_over(run, bytes, GrowthRule::doubling);
      trend.growing = {{id, bytes}};
    }
  }

  void look_for_late_climb(std::size_t end, MemoryTrend& trend) const {
    SiteBytes climbing;
    for (const SiteGroup& group : course_.groups) {
      if (const std::int64_t bytes = late_climb(group.least_bytes, end))
        course_.share_out(group, bytes, {0, 1}, {end - 1, end}, climbing);
    }
    // Bytes may only have passed from one site to another.
    const Stretch late = Stretch{0, end}.later_half();
    const std::int64_t in_all = course_.kept[end - 1] - least_in(course_.kept, late);
    if (std::min(total_of(climbing), in_all) <= tolerance_bytes_) return;
    trend.unclear = course_.rise_over(late, in_all, GrowthRule::late_climb).basis;
    trend.climbing = std::move(climbing);
  }

  /// It may be too short for windows. Its start may still belong to the main work.
  [[nodiscard]] bool keeps_rising_in(Stretch stretch) const {
    const Levels& live = course_.live;
    if (stretch.size() >= Stretch::kWindows) return steady_rise(live, stretch) > 0 && !course_.is_new_work_in(stretch);
    const std::int64_t least_step =
        (live[stretch.end - 1] - live[stretch.begin]) / static_cast<std::int64_t>(2 * stretch.size());
    return std::adjacent_find(live.data() + stretch.begin, live.data() + stretch.end,
                              [&](std::int64_t one, std::int64_t next) { return next - one <= least_step; }) ==
           live.data() + stretch.end;
  }

  void look_at_late_work(Stretch late, MemoryTrend& trend) const {
    constexpr std::size_t kLeastLevels = 3;
    if (late.begin >= late.end) return;
    const Stretch before{late.begin - 1, late.begin};
    Stretch rising{before.begin, late.end};
    while (rising.size() >= kLeastLevels && !keeps_rising_in(rising)) ++rising.begin;
    const std::int64_t bytes = course_.live[late.end - 1] - course_.live[before.begin];
    if (rising.size() < std::max(kLeastLevels, late.size() / 2) || bytes <= std::max(tolerance_bytes_, kLeastLateBytes))
      return;
    for (const SiteGroup& group : course_.groups) {
      const std::int64_t own = group.least_bytes[late.end - 1] - group.least_bytes[rising.begin];
      if (own > 0)
        course_.share_out(group, own, {rising.begin, rising.begin + 1}, {late.end - 1, late.end}, trend.kept_late);
    }
    trend.late =
        course_.rise_over(rising, course_.live[late.end - 1] - course_.live[rising.begin], GrowthRule::late_work);
    trend.late->steps = 0;  // their length is still that of the main work
  }

  /// They tell of late work that no span has covered yet. One pass through a deep model keeps a block for each layer.
  void look_at_last_gains(MemoryTrend& trend) const {
    constexpr std::int64_t kLeastBlocksOfManySteps = 100;
    constexpr double kMostEarlierShare = 0.1;
    const MemoryHistory& history = course_.history;
    const std::size_t begin = std::min(course_.end_of_main_work(), course_.size() - kSpansOfExit);
    if (!trend.late && history.gains_seconds < history.spans[course_.size() - kSpansOfExit].seconds) return;
    SiteBytes kept;
    bool has_many_steps = trend.late.has_value();
    for (const SiteGain& gain : history.gains) {
      const auto site = history.sites.find(gain.site);
      const std::int64_t* levels = site != history.sites.end() ? site->second.least_bytes.data() : nullptr;
      if (levels != nullptr && *std::max_element(levels, levels + begin) > scaled(gain.bytes, kMostEarlierShare))
        continue;
      kept[gain.site] = gain.bytes;
      has_many_steps =
          has_many_steps || (gain.bytes > kLeastLateBytes / 4 &&
                             gain.bytes / std::max<std::int64_t>(gain.block_bytes, 1) >= kLeastBlocksOfManySteps);
    }
    if (!has_many_steps ||
        total_of(kept) <= std::max({tolerance_bytes_, kLeastLateBytes, trend.late.value_or(Rise{}).bytes}))
      return;
    const double from = history.spans[begin - 1].seconds;
    trend.late = {
        total_of(kept), history.gains_seconds - from, 0, {GrowthRule::late_work, from, history.gains_seconds}};
    trend.kept_late = std::move(kept);
  }

  [[nodiscard]] SiteBytes sites_filled_in(Stretch stretch) const {
    SiteBytes filled;
    for (const auto& [id, site] : course_.history.sites) {
      if (!is_unfilled(site.kind)) continue;
      Levels levels = site.least_bytes;
      std::ranges::transform(levels, levels.begin(), std::negate());
      if (const std::int64_t bytes = steady_rise(levels, stretch)) filled[id] = bytes;
    }
    return filled;
  }

  /// A block's pages become resident when they are first written, so a rise within live bytes proves nothing.
  [[nodiscard]] bool is_far_beyond_live_bytes(Stretch stretch, std::int64_t bytes) const {
    std::int64_t most_live = 0;
    for (std::size_t i = stretch.begin; i < stretch.end; ++i)
      most_live = std::max(most_live, course_.history.spans[i].most_live_bytes);
    return bytes > scaled(most_live, kShareOfCause) &&
           course_.resident[stretch.end - 1] - most_live > scaled(bytes, kShareOfCause);
  }

  void look_at_resident_bytes(Stretch stretch, MemoryTrend& trend) const {
    const std::int64_t live_rise = std::max<std::int64_t>(Increases(course_.live, stretch).rise(), 0);
    const std::int64_t bytes = steady_rise(course_.resident, stretch) - live_rise;
    if (bytes <= std::max({kLeastFragmentationBytes, tolerance_bytes_, live_rise})) return;
    if (const std::int64_t outside = steady_rise(course_.unaccounted, stretch);
        outside > scaled(bytes, kShareOfCause) && !course_.is_new_work_in(stretch)) {
      trend.unaccounted = course_.rise_over(stretch, std::min(outside, bytes), GrowthRule::outside_malloc);
      trend.resident.reset();
      return;
    }
    SiteBytes filling = sites_filled_in(stretch);
    if (total_of(filling) > scaled(bytes, kShareOfCause)) trend.filling = std::move(filling);
    if (trend.filling.empty() && bytes <= trend.resident.value_or(Rise{}).bytes) return;
    trend.resident = course_.rise_over(
        stretch, bytes, trend.filling.empty() ? GrowthRule::resident_beyond_live : GrowthRule::filling_pool);
    trend.fragmented = trend.filling.empty() && bytes > scaled(live_rise, kLeastFragmentationPerLeak) &&
                       is_far_beyond_live_bytes(stretch, bytes);
  }

  [[nodiscard]] SiteBytes cached_beside(const MemoryTrend& trend) const {
    SiteBytes cached;
    const Stretch last = Stretch{0, course_.size() - kSpansOfExit}.last_window().last_window();
    const auto grows = [&](std::uint32_t site) {
      return trend.growing.contains(site) || trend.climbing.contains(site) || trend.kept_late.contains(site);
    };
    for (const SiteGroup& group : course_.groups) {
      if (const std::int64_t bytes =
              std::ranges::any_of(group.sites, grows) ? 0 : cached_bytes(group.least_bytes, last))
        course_.share_out(group, bytes, {0, 1}, last, cached);
    }
    return cached;
  }

  Course course_;
  std::int64_t tolerance_bytes_;
};

}  // namespace

MemoryTrend trend_of(const MemoryHistory& history, std::int64_t tolerance_bytes) {
  return TrendFinder(history, tolerance_bytes).find();
}

/// It goes by the whole run, by its later half, and so on down to the shortest stretch that a rule takes.
SiteBytes sites_growing_so_far(const MemoryHistory& whole) {
  // A process waits for this, and most of its sites have not risen in the later half.
  MemoryHistory history{whole.spans, whole.span_progress};
  for (const auto& [id, site] : whole.sites) {
    if (site.least_bytes.back() > least_in(site.least_bytes, Stretch{0, whole.spans.size()}.later_half()))
      history.sites.emplace(id, site);
  }
  const Course course(history);
  const Stretch run{0, course.size()};
  SiteBytes growing;
  for (Stretch stretch = run; stretch.size() >= kLeastRecentSpans; stretch = stretch.later_half()) {
    if (course.is_new_work_in(stretch)) continue;
    for (const auto& [site, bytes] : course.sites_growing_in(stretch)) growing[site] = std::max(growing[site], bytes);
  }
  for (const auto& [id, site] : history.sites) {
    const std::int64_t bytes =
        site.kind < BlockKind::copied && run.size() >= kPartsOfRun ? doubling_rise(site.least_bytes, run) : 0;
    if (bytes >= kWellSampledBytes) growing[id] = bytes;
  }
  return growing;
}

SiteBytes steady_copying(const MemoryHistory& history, std::int64_t tolerance_bytes) {
  /// A healthy process copies up to about this much as it first runs its code, and fills the holes in its heap.
  constexpr std::int64_t kLeastCopiedBytes = 32 << 20;
  constexpr std::size_t kLoneSteps = 3;
  SiteBytes copied;
  Levels steps(history.spans.size());
  for (const auto& [id, site] : history.sites) {
    if (site.kind != BlockKind::copied || site.least_bytes.empty()) continue;
    if (const std::int64_t most = std::ranges::max(site.least_bytes); most > 0) copied[id] = most;
    for (std::size_t i = 1; i < steps.size(); ++i)
      steps[i] += std::max<std::int64_t>(site.least_bytes[i] - site.least_bytes[i - 1], 0);
  }
  std::ranges::sort(steps);
  steps.resize(steps.size() - std::min(steps.size(), kLoneSteps));
  const std::int64_t gradual = std::min(std::accumulate(steps.begin(), steps.end(), std::int64_t{0}), total_of(copied));
  return gradual > std::max(kLeastCopiedBytes, tolerance_bytes) ? copied : SiteBytes();
}

}  // namespace memprobe

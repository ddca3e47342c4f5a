#include "supervisor/verdict/memory_trend.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <span>

#include "supervisor/verdict/levels.h"

namespace memprobe {
namespace {

/// A smaller rise of live bytes is lost in the ups and downs of an interpreter's own tables.
constexpr std::int64_t kLeastRiseBytes = 8 << 10;
/// A healthy allocator takes up to about this much while it settles.
constexpr std::int64_t kLeastFragmentationBytes = 32 << 20;

/// The spans from `begin` up to `end`, cut into four windows. The least level in a window leaves out what only one
/// step of the program holds.
struct Stretch {
  std::size_t begin;
  std::size_t end;

  [[nodiscard]] std::size_t size() const { return end - begin; }
  [[nodiscard]] Stretch window(std::size_t i) const { return {begin + size() * i / 4, begin + size() * (i + 1) / 4}; }
  /// As long, where the run has room for that.
  [[nodiscard]] Stretch preceding() const { return {begin - std::min(begin, size()), begin}; }
};

std::int64_t least_in(const Levels& levels, Stretch stretch) {
  return *std::min_element(levels.data() + stretch.begin, levels.data() + stretch.end);
}

/// From each window to the next.
using Increases = std::array<std::int64_t, 3>;

Increases increases_in(const Levels& levels, Stretch stretch) {
  Increases increases{};
  for (std::size_t i = 0; i < increases.size(); ++i)
    increases.at(i) = least_in(levels, stretch.window(i + 1)) - least_in(levels, stretch.window(i));
  return increases;
}

/// For each window. One increase may hold a step that happens only once, such as a late import, and is then left out.
std::int64_t usual_increase(Increases increases) {
  std::ranges::sort(increases);
  const auto [least, middle, most] = increases;
  return most > 2 * middle ? (least + middle) / 2 : (least + middle + most) / 3;
}

/// What is gathered in each epoch and dropped at its end only rises to where it has been, in the spans from `since`.
bool was_as_high(const Levels& levels, Stretch stretch, std::size_t since) {
  const std::size_t width = stretch.window(3).size();
  for (std::size_t end = stretch.begin; end >= since + width; end -= width) {
    if (least_in(levels, {end - width, end}) >= least_in(levels, stretch.window(2))) return true;
  }
  return false;
}

/// The rise over the stretch, if it is steady and lasts to its end; else 0.
std::int64_t steady_rise(const Levels& levels, Stretch stretch) {
  const Increases increases = increases_in(levels, stretch);
  const std::int64_t usual = usual_increase(increases);
  if (usual <= 0 || 2 * std::ranges::min(increases) < usual) return 0;
  const bool slows_down = 2 * increases[0] > 3 * increases[1] && 2 * increases[1] > 3 * increases[2];
  const Stretch last = stretch.window(3);
  const bool has_stopped = 2 * (least_in(levels, last.window(3)) - least_in(levels, last)) < usual - usual / 4;
  return slows_down || has_stopped || was_as_high(levels, stretch, stretch.preceding().begin) ? 0 : 4 * usual;
}

/// The first window may hold the end of a faster rise, such as that of loading, which is no part of this one's size.
Stretch after_faster_start(const Levels& levels, Stretch stretch) {
  for (Stretch rest = stretch; rest.begin <= stretch.window(1).begin; ++rest.begin) {
    const Increases increases = increases_in(levels, rest);
    if (3 * increases[0] <= 4 * std::max(increases[1], increases[2]))
      return steady_rise(levels, rest) > 0 ? rest : stretch;
  }
  return stretch;
}

/// A container that doubles its capacity grows in ever rarer steps. Returns what it holds, or 0.
std::int64_t doubling_rise(const Levels& levels, Stretch run) {
  const auto level_at = [&](std::size_t end) {
    return least_in(levels, {end - std::max<std::size_t>(end / 16, 1), end});
  };
  const std::int64_t held = level_at(run.end);
  for (std::size_t end = run.end; end > run.end / 8; end /= 2) {
    if (level_at(end / 2) <= 0 || 2 * level_at(end) < 3 * level_at(end / 2)) return 0;
  }
  std::int64_t largest_step = 0;
  for (std::size_t i = run.end / 2; i < run.end; ++i) largest_step = std::max(largest_step, levels[i] - levels[i - 1]);
  return 10 * largest_step >= 3 * held ? held : 0;
}

/// The sites under one Python stack. One of them alone may have too few samples to show a trend.
struct SiteGroup {
  Levels least_bytes;
  std::vector<std::uint32_t> sites;
};

class TrendFinder {
 public:
  TrendFinder(const MemoryHistory& history, std::int64_t tolerance_bytes)
      : history_(history), spans_(history.spans), tolerance_bytes_(tolerance_bytes) {
    for (const MemorySpan& span : spans_) {
      live_.push_back(span.least_live_bytes);
      resident_.push_back(span.resident_bytes);
      unaccounted_.push_back(span.unaccounted_bytes);
    }
    std::map<std::uint32_t, std::size_t> group_of;
    for (const auto& [id, site] : history.sites) {
      if (is_unfilled(site.kind)) continue;
      const std::size_t index = site.python_stack == 0
                                    ? groups_.size()
                                    : group_of.try_emplace(site.python_stack, groups_.size()).first->second;
      if (index == groups_.size()) groups_.push_back({Levels(spans_.size()), {}});
      SiteGroup& group = groups_[index];
      group.sites.push_back(id);
      std::ranges::transform(group.least_bytes, site.least_bytes, group.least_bytes.begin(), std::plus());
    }
    kept_ = live_;
    // The last span or two may hold the freeing of everything.
    const std::size_t end = spans_.size() < 8 ? 0 : std::min(end_of_main_work(), spans_.size() - 2);
    for (SiteGroup& group : groups_) leave_out_sawtooth(group.least_bytes, kept_, end);
    gradual_ = kept_;
    for (const SiteGroup& group : groups_) leave_out_lone_step(group.least_bytes, gradual_);
  }

  [[nodiscard]] MemoryTrend find() const {
    MemoryTrend trend{.long_enough = is_long_enough()};
    if (!trend.long_enough) return trend;
    const std::vector<Stretch> candidates = stretches();
    for (const Stretch stretch : candidates) {
      if (!trend.live || trend.live->bytes <= tolerance_bytes_) look_at_live_bytes(stretch, trend);
      if (!trend.fragmented && !trend.unaccounted && trend.filling.empty()) look_at_resident_bytes(stretch, trend);
    }
    if (!trend.live || trend.live->bytes <= tolerance_bytes_) look_for_doubling(candidates[0], trend);
    for (const std::size_t end : {spans_.size(), spans_.size() - 2}) {
      if (trend.climbing.empty() && end <= end_of_main_work()) look_for_late_climb(end, trend);
    }
    if (trend.live.value_or(Rise{}).bytes > tolerance_bytes_) {
      trend.unclear = false;
      trend.climbing.clear();
    }
    trend.cached = cached_beside(trend, candidates[0].end);
    return trend;
  }

 private:
  [[nodiscard]] double progress_at(std::size_t span) const {
    return static_cast<double>(span * history_.span_progress);
  }

  [[nodiscard]] double mean_work_since(Stretch stretch) const {
    double sum = 0;
    for (std::size_t i = stretch.begin; i < stretch.end; ++i) sum += spans_[i].work_since;
    return sum / static_cast<double>(stretch.size());
  }

  /// The length of a step must be the same in most of the stretch's later half.
  [[nodiscard]] double steps_in(Stretch stretch) const {
    const auto later = std::span(spans_).first(stretch.end).last(stretch.size() / 2);
    for (const MemorySpan& span : later) {
      const std::int64_t length = span.tensors_per_step;
      if (length != 0 && 2 * std::ranges::count(later, length, &MemorySpan::tensors_per_step) > std::ssize(later))
        return static_cast<double>(later.back().tensors_so_far - spans_[stretch.begin].tensors_so_far) /
               static_cast<double>(length);
    }
    return 0;
  }

  [[nodiscard]] Rise rise_over(Stretch stretch, std::int64_t bytes) const {
    // Only the ends of spans are known.
    const double with_first = static_cast<double>(stretch.size()) / static_cast<double>(stretch.size() - 1);
    return {bytes, with_first * (spans_[stretch.end - 1].seconds - spans_[stretch.begin].seconds),
            with_first * steps_in(stretch)};
  }

  /// In work that is new, every allocation is a first one, and so a step.
  [[nodiscard]] bool is_new_work_in(Stretch stretch) const {
    return mean_work_since(stretch.window(3)) > progress_at(stretch.window(2).begin);
  }

  /// A quarter of the run must be work that it had begun an eighth of the run before.
  [[nodiscard]] bool is_long_enough() const {
    const double whole = progress_at(spans_.size());
    std::size_t repeating = 0;
    for (std::size_t i = 0; i < spans_.size(); ++i)
      repeating += spans_[i].work_since <= progress_at(i) - whole / 8 ? 1 : 0;
    return whole >= kLeastProgress && 4 * repeating >= spans_.size();
  }

  /// Up to the last quarter of a run may be other work, such as a final evaluation.
  [[nodiscard]] std::size_t end_of_main_work() const {
    std::size_t end = spans_.size() * 3 / 4;
    while (end < spans_.size() && mean_work_since({end, spans_.size()}) < 0.9 * progress_at(end)) ++end;
    return end;
  }

  /// The longest first. The last span or two may hold the freeing of everything.
  [[nodiscard]] std::vector<Stretch> stretches() const {
    const std::size_t count = spans_.size();
    std::vector<Stretch> all;
    for (const std::size_t end : {count, count - 2, end_of_main_work()}) {
      for (std::size_t sixteenths = 0; end >= count * sixteenths / 16 + count / 4; ++sixteenths)
        all.push_back({count * sixteenths / 16, end});
    }
    // A long job's recent past counts by itself, as long as its usual work goes on.
    constexpr std::size_t kLeastRecentSpans = 8;
    for (std::size_t size = count / 4; size >= kLeastRecentSpans && end_of_main_work() == count; size = size * 3 / 4) {
      if (rise_over({count - size, count}, 0).seconds >= kLeastRecentSeconds && progress_at(size) >= kLeastProgress)
        all.push_back({count - size, count});
    }
    return all;
  }

  /// Work that keeps much of what it allocates, and then gives way to other work, was loading something.
  [[nodiscard]] bool was_loading(Stretch stretch, std::int64_t rise_bytes) const {
    const Stretch rest{end_of_main_work(), spans_.size()};
    std::int64_t allocated_bytes = 0;
    for (std::size_t i = stretch.begin; i < stretch.end; ++i) allocated_bytes += spans_[i].allocated_bytes;
    return rest.size() >= 2 && 2 * progress_at(rest.size()) >= kLeastProgress && 4 * rise_bytes >= allocated_bytes &&
           stretch.window(2).begin < rest.begin && !rises_in(rest, rise_bytes, stretch);
  }

  /// Whether live bytes rise in `part` at half the rate, or more, that they do in `whole`.
  [[nodiscard]] bool rises_in(Stretch part, std::int64_t whole_bytes, Stretch whole) const {
    const Stretch later{part.begin + part.size() / 2, part.end};
    const std::int64_t bytes = least_in(gradual_, later) - gradual_[part.begin];
    return 2 * bytes * static_cast<std::int64_t>(whole.size()) >= whole_bytes * static_cast<std::int64_t>(later.size());
  }

  /// A group counts if it rose more than once, not much more slowly than before, and higher than ever.
  [[nodiscard]] SiteBytes sites_growing_in(Stretch stretch) const {
    const Stretch before = stretch.preceding();
    SiteBytes growing;
    for (const SiteGroup& group : groups_) {
      const Increases increases = increases_in(group.least_bytes, stretch);
      const std::int64_t usual = usual_increase(increases);
      const std::int64_t earlier =
          before.size() == stretch.size() ? usual_increase(increases_in(group.least_bytes, before)) : 0;
      if (usual <= 0 || 2 * earlier > 3 * usual + kWellSampledBytes || was_as_high(group.least_bytes, stretch, 0))
        continue;
      const Stretch since = increases[0] > 2 * usual ? stretch.window(1) : stretch.window(0);
      share_out(group, 4 * usual, since, stretch.window(3), growing);
    }
    return growing;
  }

  /// Gives each of the group's sites a part of the bytes, by how much it grew between two windows.
  void share_out(const SiteGroup& group, std::int64_t bytes, Stretch from, Stretch to, SiteBytes& shares) const {
    const auto grown = [&](std::uint32_t site) {
      const Levels& levels = history_.sites.at(site).least_bytes;
      return static_cast<double>(std::max<std::int64_t>(least_in(levels, to) - least_in(levels, from), 0));
    };
    double all = 0;
    for (const std::uint32_t site : group.sites) all += grown(site);
    for (const std::uint32_t site : group.sites) {
      if (grown(site) > 0) shares[site] = static_cast<std::int64_t>(static_cast<double>(bytes) * grown(site) / all);
    }
  }

  void look_at_live_bytes(Stretch stretch, MemoryTrend& trend) const {
    const bool is_new_work = is_new_work_in(stretch);
    const std::int64_t bytes = steady_rise(is_new_work ? kept_ : gradual_, stretch);
    if (bytes < kLeastRiseBytes || (trend.live && bytes <= tolerance_bytes_) || was_loading(stretch, bytes)) return;
    if (is_new_work) {
      if (trend.unclear || bytes <= tolerance_bytes_ || stretch.end != spans_.size()) return;
      trend.unclear = true;
      trend.climbing = sites_growing_in(stretch);
      return;
    }
    SiteBytes growing = sites_growing_in(stretch);

    // Several things that each happen once can add up to an even slope.
    if (bytes > kWellSampledBytes && 4 * total_of(growing) < bytes) return;
    const Stretch own = after_faster_start(gradual_, stretch);
    SiteBytes own_growing = sites_growing_in(own);
    trend.live = rise_over(own, steady_rise(gradual_, own));
    trend.growing = std::move(own_growing.empty() ? growing : own_growing);
  }

  void look_for_late_climb(std::size_t end, MemoryTrend& trend) const {
    SiteBytes climbing;
    for (const SiteGroup& group : groups_) {
      if (const std::int64_t bytes = late_climb(group.least_bytes, end))
        share_out(group, bytes, {0, 1}, {end - 1, end}, climbing);
    }
    // Bytes may only have passed from one site to another.
    const std::int64_t in_all = kept_[end - 1] - least_in(kept_, {end / 2, end});
    if (std::min(total_of(climbing), in_all) <= tolerance_bytes_) return;
    trend.unclear = true;
    trend.climbing = std::move(climbing);
  }

  void look_for_doubling(Stretch run, MemoryTrend& trend) const {
    const std::int64_t in_all = least_in(live_, run.window(3).window(3)) - least_in(live_, run.window(1));
    for (const auto& [id, site] : history_.sites) {
      const std::int64_t bytes = doubling_rise(site.least_bytes, run);
      if (is_unfilled(site.kind) || bytes < std::max(kWellSampledBytes, trend.live.value_or(Rise{}).bytes) ||
          4 * in_all < bytes || was_loading(run, bytes))
        continue;
      trend.live = rise_over(run, bytes);
      trend.growing = {{id, bytes}};
    }
  }

  [[nodiscard]] SiteBytes sites_filled_in(Stretch stretch) const {
    SiteBytes filled;
    for (const auto& [id, site] : history_.sites) {
      if (!is_unfilled(site.kind)) continue;
      Levels levels = site.least_bytes;
      std::ranges::transform(levels, levels.begin(), std::negate());
      if (const std::int64_t bytes = steady_rise(levels, stretch)) filled[id] = bytes;
    }
    return filled;
  }

  void look_at_resident_bytes(Stretch stretch, MemoryTrend& trend) const {
    const std::int64_t live_rise = std::max<std::int64_t>(4 * usual_increase(increases_in(live_, stretch)), 0);
    const std::int64_t bytes = steady_rise(resident_, stretch) - live_rise;
    if (bytes <= std::max({kLeastFragmentationBytes, tolerance_bytes_, live_rise})) return;
    if (const std::int64_t outside = steady_rise(unaccounted_, stretch);
        2 * outside > bytes && !is_new_work_in(stretch)) {
      trend.unaccounted = rise_over(stretch, std::min(outside, bytes));
      trend.resident.reset();
      return;
    }
    std::int64_t most_live = 0;
    for (std::size_t i = stretch.begin; i < stretch.end; ++i)
      most_live = std::max(most_live, spans_[i].most_live_bytes);
    SiteBytes filling = sites_filled_in(stretch);
    if (2 * total_of(filling) > bytes) trend.filling = std::move(filling);
    if (trend.filling.empty() && bytes <= trend.resident.value_or(Rise{}).bytes) return;
    trend.resident = rise_over(stretch, bytes);
    // A block's pages become resident when they are first written, so a rise within live bytes proves nothing. The
    // gaps between the blocks of a large leak go away with that leak.
    trend.fragmented = trend.filling.empty() && bytes > 4 * live_rise && 2 * bytes > most_live &&
                       2 * (resident_[stretch.end - 1] - most_live) > bytes;
  }

  [[nodiscard]] SiteBytes cached_beside(const MemoryTrend& trend, std::size_t end) const {
    constexpr std::size_t kLeastRises = 4;
    SiteBytes cached;
    const Stretch last = Stretch{0, end - 2}.window(3).window(3);
    for (const SiteGroup& group : groups_) {
      const auto grows = [&](std::uint32_t site) {
        return trend.growing.contains(site) || trend.climbing.contains(site);
      };
      if (std::ranges::any_of(group.sites, grows)) continue;
      // Counts the levels that it reached and never left again.
      const std::int64_t held = least_in(group.least_bytes, last);
      std::int64_t floor = held;
      std::size_t rises = 0;
      for (std::size_t i = last.begin; i-- > 0;) {
        rises += group.least_bytes[i] < floor ? 1 : 0;
        floor = std::min(floor, group.least_bytes[i]);
      }
      const bool mostly_early = 2 * (least_in(group.least_bytes, {last.end * 3 / 4, last.end}) - floor) >= held - floor;
      if (rises >= kLeastRises && mostly_early) share_out(group, held - floor, {0, 1}, last, cached);
    }
    return cached;
  }

  const MemoryHistory& history_;
  const std::vector<MemorySpan>& spans_;
  std::int64_t tolerance_bytes_;
  Levels live_;
  Levels kept_;     ///< live bytes without what each epoch drops
  Levels gradual_;  ///< and without lone steps
  Levels resident_;
  Levels unaccounted_;
  std::vector<SiteGroup> groups_;
};

}  // namespace

std::int64_t total_of(const SiteBytes& sites) {
  std::int64_t total = 0;
  for (const auto& [site, bytes] : sites) total += bytes;
  return total;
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

MemoryTrend trend_of(const MemoryHistory& history, std::int64_t tolerance_bytes) {
  return TrendFinder(history, tolerance_bytes).find();
}

}  // namespace memprobe

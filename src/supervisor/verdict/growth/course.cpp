#include "supervisor/verdict/growth/course.h"

#include <algorithm>
#include <span>

namespace memprobe {
namespace {

/// Fewer spans than this show no sawtooth.
constexpr std::size_t kLeastSpansOfEpochs = 8;
/// Work repeats if it had begun this share of the run before, and this share of a run must be such work.
constexpr double kLeastAgeOfRepeatedWork = 0.125;
constexpr double kLeastShareOfRepeatedWork = 0.25;
/// The rest of a run is other work if its code first ran, on average, this late.
constexpr double kLeastStartOfOtherWork = 0.9;
/// Loading keeps at least this share of what it allocates.
constexpr double kLeastShareKeptByLoading = 0.25;
/// A rise goes on in other work if it keeps this share of its rate.
constexpr double kLeastShareOfLastingRate = 0.5;

}  // namespace

std::int64_t total_of(const SiteBytes& sites) {
  std::int64_t total = 0;
  for (const auto& [site, bytes] : sites) total += bytes;
  return total;
}

Course::Course(const MemoryHistory& whole) : history(whole) {
  for (const MemorySpan& span : history.spans) {
    live.push_back(span.least_live_bytes);
    resident.push_back(span.resident_bytes);
    unaccounted.push_back(span.unaccounted_bytes);
  }
  std::map<std::uint32_t, std::size_t> group_of;
  for (const auto& [id, site] : history.sites) {
    if (site.kind >= BlockKind::copied) continue;
    const std::size_t index =
        site.python_stack == 0 ? groups.size() : group_of.try_emplace(site.python_stack, groups.size()).first->second;
    if (index == groups.size()) groups.push_back({Levels(size()), {}});
    SiteGroup& group = groups[index];
    group.sites.push_back(id);
    std::ranges::transform(group.least_bytes, site.least_bytes, group.least_bytes.begin(), std::plus());
  }
  kept = live;
  const std::size_t end = size() < kLeastSpansOfEpochs ? 0 : std::min(end_of_main_work(), size() - kSpansOfExit);
  for (SiteGroup& group : groups) leave_out_sawtooth(group.least_bytes, kept, end);
  gradual = kept;
  for (const SiteGroup& group : groups) leave_out_lone_step(group.least_bytes, gradual);
}

double Course::mean_work_since(Stretch stretch) const {
  double sum = 0;
  for (std::size_t i = stretch.begin; i < stretch.end; ++i) sum += history.spans[i].work_since;
  return sum / static_cast<double>(stretch.size());
}

/// The length of a step must be the same in most of the stretch's later half.
double Course::steps_in(Stretch stretch) const {
  const auto later = std::span(history.spans).first(stretch.end).last(stretch.size() / 2);
  for (const MemorySpan& span : later) {
    const std::int64_t length = span.tensors_per_step;
    if (length != 0 && 2 * std::ranges::count(later, length, &MemorySpan::tensors_per_step) > std::ssize(later))
      return static_cast<double>(later.back().tensors_so_far - history.spans[stretch.begin].tensors_so_far) /
             static_cast<double>(length);
  }
  return 0;
}

/// Only the ends of spans are known.
Rise Course::rise_over(Stretch stretch, std::int64_t bytes, GrowthRule rule) const {
  const double with_first = static_cast<double>(stretch.size()) / static_cast<double>(stretch.size() - 1);
  const double end = history.spans[stretch.end - 1].seconds;
  const double seconds = with_first * (end - history.spans[stretch.begin].seconds);
  return {bytes, seconds, with_first * steps_in(stretch), {rule, std::max(end - seconds, 0.0), end}};
}

bool Course::is_long_enough() const {
  const double whole = progress_of(size());
  double repeating = 0;
  for (std::size_t i = 0; i < size(); ++i)
    repeating += history.spans[i].work_since <= progress_of(i) - kLeastAgeOfRepeatedWork * whole ? 1 : 0;
  return whole >= kLeastProgress && repeating >= kLeastShareOfRepeatedWork * static_cast<double>(size());
}

bool Course::is_new_work_in(Stretch stretch) const {
  return mean_work_since(stretch.last_window()) > progress_of(stretch.later_half().begin);
}

std::size_t Course::end_of_main_work() const {
  std::size_t end = Stretch{0, size()}.last_window().begin;
  while (end < size() && mean_work_since({end, size()}) < kLeastStartOfOtherWork * progress_of(end)) ++end;
  return end;
}

bool Course::was_loading(Stretch stretch, std::int64_t rise_bytes) const {
  const Stretch rest{end_of_main_work(), size()};
  const bool gives_way =
      rest.size() >= 2 && 2 * progress_of(rest.size()) >= kLeastProgress && stretch.later_half().begin < rest.begin;
  std::int64_t allocated_bytes = 0;
  for (std::size_t i = stretch.begin; i < stretch.end; ++i) allocated_bytes += history.spans[i].allocated_bytes;
  if (!gives_way || rise_bytes < scaled(allocated_bytes, kLeastShareKeptByLoading)) return false;
  const double share_of_spans = static_cast<double>(rest.later_half().size()) / static_cast<double>(stretch.size());
  return least_in(gradual, rest.later_half()) - gradual[rest.begin] <
         scaled(rise_bytes, kLeastShareOfLastingRate * share_of_spans);
}

std::vector<RuledStretch> Course::stretches_to_judge() const {
  const std::size_t count = size();
  const std::size_t least_size = count * kLeastPartsOfRise / kPartsOfRun;
  std::vector<RuledStretch> all;
  for (const std::size_t end : {count, count - kSpansOfExit, end_of_main_work()}) {
    for (std::size_t parts = 0; end >= count * parts / kPartsOfRun + least_size; ++parts)
      all.push_back({{count * parts / kPartsOfRun, end}, GrowthRule::steady_rise});
  }
  // A long job's recent past counts by itself, as long as its usual work goes on.
  if (end_of_main_work() != count) return all;
  for (std::size_t spans = least_size; spans >= kLeastRecentSpans; spans = Stretch{0, spans}.last_window().begin) {
    const RuledStretch recent{{count - spans, count}, GrowthRule::recent_rise};
    if (rise_over(recent.stretch, 0, recent.rule).seconds >= kLeastRecentSeconds &&
        progress_of(spans) >= kLeastProgress)
      all.push_back(recent);
  }
  return all;
}

SiteBytes Course::sites_growing_in(Stretch stretch) const {
  SiteBytes growing;
  for (const SiteGroup& group : groups) {
    if (!keeps_growing(group.least_bytes, stretch)) continue;
    const Increases increases(group.least_bytes, stretch);
    share_out(group, increases.rise(), stretch.window(increases.starts_with_a_step() ? 1 : 0), stretch.last_window(),
              growing);
  }
  return growing;
}

void Course::share_out(const SiteGroup& group, std::int64_t bytes, Stretch from, Stretch to, SiteBytes& shares) const {
  const auto grown = [&](std::uint32_t site) {
    const Levels& levels = history.sites.at(site).least_bytes;
    return static_cast<double>(std::max<std::int64_t>(least_in(levels, to) - least_in(levels, from), 0));
  };
  double all = 0;
  for (const std::uint32_t site : group.sites) all += grown(site);
  for (const std::uint32_t site : group.sites) {
    if (grown(site) > 0) shares[site] = static_cast<std::int64_t>(static_cast<double>(bytes) * grown(site) / all);
  }
}

}  // namespace memprobe

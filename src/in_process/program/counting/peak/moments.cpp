#include "in_process/program/counting/peak/moments.h"

#include <bit>

#include "common/base/thinning.h"
#include "in_process/program/python/stacks.h"

namespace memprobe::guard {
namespace {

constexpr std::int64_t kPartsOfLargeSite = 2048;
constexpr std::int64_t kPartsOfNewHigh = 512;
constexpr std::size_t kMostMoments = 1024;
constexpr double kFirstSlotSeconds = 0.001;

bool is_large(const CountedSite& site) {
  return site.kind < BlockKind::copied && site.bytes > 0 && kPartsOfLargeSite * site.bytes >= live_bytes_in(site.space);
}

}  // namespace

struct HighMoment {
  std::uint64_t key;
  MomentRecord record;
  std::uint32_t python_stack;
  bool has_changed;
};

struct SpaceHistory {
  std::size_t point_count;
  unsigned slot_doublings;
  std::array<TimePoint, kMaxTimePoints + 1> points;
  AddressTable<std::uint32_t> places;
  std::int64_t lowest_bytes;  ///< once all places are taken, no moment is lower
  std::array<HighMoment, kMostMoments> high;
  std::array<std::array<SiteLevel, kMostSiteLevels>, kMostMoments> site_levels;

  /// Null if there is no memory for it.
  static SpaceHistory* of(Counts& counts, Space space) {
    SpaceHistory*& history = counts.own.peaks[space].history;
    return history != nullptr ? history : history = static_cast<SpaceHistory*>(map_pages(sizeof(SpaceHistory)));
  }

  std::span<HighMoment> moments() { return std::span(high).first(places.size()); }

  void thin_out_from(std::size_t first) {
    point_count = first + thin_out(std::span(points).first(point_count).subspan(first),
                                   kFirstSlotSeconds * static_cast<double>(std::uint64_t{1} << slot_doublings),
                                   [](const TimePoint& one) { return one.bytes.total(); });
  }

  /// The lowest moment makes room for a higher one.
  HighMoment* place_for(std::uint64_t key, std::int64_t level) {
    if (const std::uint32_t* known = places.find(key)) return &high[*known];
    auto place = static_cast<std::uint32_t>(places.size());
    if (place == high.size()) {
      if (level <= lowest_bytes + level / kPartsOfNewHigh) return nullptr;
      const MomentRecord& lowest =
          std::ranges::min_element(high, {}, [](const HighMoment& one) { return one.record.live_bytes; })->record;
      lowest_bytes = lowest.live_bytes;
      if (level <= lowest_bytes + level / kPartsOfNewHigh) return nullptr;
      place = lowest.place;
      places.erase(high[place].key);
    }
    return places.insert(key, place) ? &(high[place] = {key, {.place = place}}) : nullptr;
  }
};

void note_if_large(Counts& counts, std::uint32_t site) {
  CountedSite& own = counts.all_sites[site];
  if (is_large(own) && !std::exchange(own.was_large, true)) counts.large_sites[counts.large_site_count++] = site;
}

std::size_t list_large_sites(Counts& counts, Space space, std::span<SiteLevel> into) {
  std::size_t count = 0;
  for (const std::uint32_t number : std::span(counts.large_sites).first(counts.large_site_count)) {
    const CountedSite& site = counts.all_sites[number];
    if (site.space == space && is_large(site) && count < into.size())
      into[count++] = {number, static_cast<std::uint32_t>(site.bytes / 1024)};
  }
  return count;
}

void add_time_point(Counts& counts, Space space, std::int64_t nanoseconds, Phase phase) {
  SpaceHistory* history = SpaceHistory::of(counts, space);
  if (history == nullptr) return;
  TimePoint& point = history->points[history->point_count++] = {static_cast<double>(nanoseconds) / 1e9,
                                                                counts.role_bytes[space], counts.step, phase};
  point.bytes.of(space == kHostSpace ? Role::other : Role::tensors) += live_bytes_in(space) - point.bytes.total();
  history->thin_out_from(history->point_count < 2 ? 0 : history->point_count - 2);
  while (history->point_count > kMaxTimePoints) {
    ++history->slot_doublings;
    history->thin_out_from(0);
  }
}

std::span<const TimePoint> time_points(Counts& counts, Space space) {
  const SpaceHistory* history = counts.own.peaks[space].history;
  return history != nullptr ? std::span(history->points).first(history->point_count) : std::span<const TimePoint>();
}

/// One line may make small batches and large ones, and keep other things meanwhile.
void note_moment(Counts& counts, Space space, std::int64_t block_bytes) {
  if (space == kHostSpace) counts.touched_since_moment = 0;
  SpaceHistory* history = SpaceHistory::of(counts, space);
  const std::uint32_t python_stack = levels.latest_moment.python_stack;
  const auto size_class = std::bit_width(static_cast<std::uint64_t>(block_bytes) >> 20U);
  const std::uint64_t key = mix(mix(1, python_stack), static_cast<std::uint64_t>(size_class)) | 1U;
  const std::int64_t level = live_bytes_in(space);
  HighMoment* moment = history != nullptr ? history->place_for(key, level) : nullptr;
  if (moment == nullptr || level <= moment->record.live_bytes + level / kPartsOfNewHigh) return;
  const std::uint32_t place = moment->record.place;
  const auto sites = static_cast<std::uint32_t>(list_large_sites(counts, space, history->site_levels[place]));
  *moment = {key, {place, counts.pauses, sites, level}, python_stack, true};
}

void note_moment_of_touches(Counts& counts) {
  if (finds_peak() && under_test && kPartsOfNewHigh * counts.touched_since_moment > live_bytes_in(kHostSpace))
    note_moment(counts, kHostSpace, counts.touched_since_moment);
}

std::uint32_t changed_moments(Counts& counts, Space space) {
  SpaceHistory* history = counts.own.peaks[space].history;
  return history == nullptr
             ? 0
             : static_cast<std::uint32_t>(std::ranges::count(history->moments(), true, &HighMoment::has_changed));
}

void write_changed_moments(Counts& counts, Space space) {
  SpaceHistory* history = counts.own.peaks[space].history;
  if (history == nullptr) return;
  for (HighMoment& moment : history->moments()) {
    if (!std::exchange(moment.has_changed, false)) continue;
    counts.own.outbox.add(moment.record);
    send_python_stack(moment.python_stack, counts.own.outbox);
    counts.own.outbox.send(history->site_levels[moment.record.place].data(), moment.record.sites * sizeof(SiteLevel));
  }
}

void release_history(PeakOfSpace& peak) {
  if (peak.history == nullptr) return;
  peak.history->places.clear();
  unmap_pages(std::exchange(peak.history, nullptr), sizeof(SpaceHistory));
}

}  // namespace memprobe::guard

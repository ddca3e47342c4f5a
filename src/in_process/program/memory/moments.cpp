#include "in_process/program/memory/moments.h"

#include <bit>
#include <bitset>

#include "memprobe/peak_record.h"
#include "in_process/guard/address_table.h"
#include "in_process/program/holders/walks.h"
#include "in_process/program/runtime/process.h"
#include "in_process/program/runtime/python_stacks.h"

namespace memprobe::guard {
namespace {

constexpr std::int64_t kPartsOfLargeSite = 2048;
constexpr std::int64_t kPartsOfNewHigh = 512;

struct HighMoment {
  std::uint64_t key;
  MomentRecord record;
  std::uint32_t python_stack;
  bool has_changed;
};

struct Moments {
  AddressTable<std::uint32_t> places;
  std::int64_t lowest_bytes;  ///< once all places are taken, no moment is lower
  std::array<HighMoment, 1024> high;
  std::array<std::array<SiteLevel, 256>, 1024> levels;

  std::span<HighMoment> all() { return std::span(high).first(places.size()); }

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

/// Each is mapped when it is first needed, and may stay null.
constinit std::array<Moments*, kSpaces> moments_by_space{};
constinit std::array<std::uint32_t, kMaxCountedSites> large_sites{};
constinit std::size_t large_site_count = 0;
constinit std::bitset<kMaxCountedSites> is_listed_as_large;
constinit std::uint32_t latest_python_stack = 0;

std::span<HighMoment> all_moments(Space space) {
  return moments_by_space[space] != nullptr ? moments_by_space[space]->all() : std::span<HighMoment>();
}

void note_if_higher(Space space, std::uint64_t key) {
  Moments*& moments = moments_by_space[space];
  if (moments == nullptr) moments = static_cast<Moments*>(map_pages(sizeof(Moments)));
  const std::int64_t level = live_bytes_in(space);
  HighMoment* moment = moments != nullptr ? moments->place_for(key | 1U, level) : nullptr;
  if (moment == nullptr || level <= moment->record.live_bytes + level / kPartsOfNewHigh) return;
  *moment = {moment->key, {moment->record.place, walks_begun(), 0, level}, latest_python_stack, true};
  auto& levels = moments->levels[moment->record.place];
  for (const std::uint32_t number : sites_that_were_large()) {
    const CountedSite& site = counted_sites()[number];
    if (site.space == space && is_large_site(site) && moment->record.sites < levels.size())
      levels[moment->record.sites++] = {number, static_cast<std::uint32_t>(site.bytes / 1024)};
  }
}

}  // namespace

bool is_large_site(const CountedSite& site) {
  return site.kind < BlockKind::copied && site.bytes > 0 && kPartsOfLargeSite * site.bytes >= live_bytes_in(site.space);
}

bool was_large_site(const CountedSite& site) { return is_listed_as_large[number_of(site)]; }

std::span<const std::uint32_t> sites_that_were_large() { return std::span(large_sites).first(large_site_count); }

/// One line may make small batches and large ones, and keep other things meanwhile.
void note_moment(const CountedSite& site, std::uint32_t python_stack) {
  if (!was_large_site(site) && is_large_site(site))
    is_listed_as_large[large_sites[large_site_count++] = number_of(site)] = true;
  latest_python_stack = python_stack;
  const auto size_class = std::bit_width(static_cast<std::uint64_t>(site.block_bytes) >> 20U);
  note_if_higher(site.space, mix(mix(1, python_stack), static_cast<std::uint64_t>(size_class)));
}

void note_moment_of_walk(Space space) { note_if_higher(space, mix(mix(2, 0), walks_begun())); }

std::uint32_t changed_moments(Space space) {
  return static_cast<std::uint32_t>(std::ranges::count(all_moments(space), true, &HighMoment::has_changed));
}

void send_changed_moments(Space space, Connection& connection) {
  for (const HighMoment& moment : all_moments(space)) {
    if (!moment.has_changed) continue;
    connection.send(&moment.record, sizeof moment.record);
    send_python_stack(moment.python_stack, connection);
    connection.send(moments_by_space[space]->levels[moment.record.place].data(),
                    moment.record.sites * sizeof(SiteLevel));
  }
}

void mark_moments_as_sent(Space space) {
  for (HighMoment& moment : all_moments(space)) moment.has_changed = false;
}

void forget_moments_after_fork() {
  for (Moments* moments : moments_by_space) {
    if (moments == nullptr) continue;
    moments->places.clear();
    moments->lowest_bytes = 0;
  }
}

}  // namespace memprobe::guard

#include "target/program/memory/moments.h"

#include <bit>
#include <bitset>

#include "memprobe/peak_record.h"
#include "target/guard/address_table.h"
#include "target/program/holders/walks.h"
#include "target/program/runtime/process.h"
#include "target/program/runtime/python_stacks.h"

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

constinit std::array<HighMoment, 1024> high_moments{};
constinit std::array<std::array<SiteLevel, 256>, high_moments.size()> levels_at_moments{};
constinit AddressTable<std::uint32_t> places_of_moments;
/// Once all places are taken, no moment is lower than this.
constinit std::int64_t lowest_moment_bytes = 0;
constinit std::array<std::uint32_t, kMaxCountedSites> large_sites{};
constinit std::size_t large_site_count = 0;
constinit std::bitset<kMaxCountedSites> is_listed_as_large;
constinit std::uint32_t latest_python_stack = 0;

std::span<HighMoment> all_moments() { return std::span(high_moments).first(places_of_moments.size()); }

/// The lowest moment makes room for a higher one.
HighMoment* place_for(std::uint64_t key, std::int64_t level) {
  if (const std::uint32_t* known = places_of_moments.find(key)) return &high_moments[*known];
  auto place = static_cast<std::uint32_t>(places_of_moments.size());
  if (place == high_moments.size()) {
    if (level <= lowest_moment_bytes + level / kPartsOfNewHigh) return nullptr;
    const MomentRecord& lowest =
        std::ranges::min_element(high_moments, {}, [](const HighMoment& one) { return one.record.live_bytes; })->record;
    lowest_moment_bytes = lowest.live_bytes;
    if (level <= lowest_moment_bytes + level / kPartsOfNewHigh) return nullptr;
    place = lowest.place;
    places_of_moments.erase(high_moments[place].key);
  }
  return places_of_moments.insert(key, place) ? &(high_moments[place] = {key, {.place = place}}) : nullptr;
}

void note_if_higher(std::uint64_t key) {
  const std::int64_t level = touched_live_bytes();
  HighMoment* moment = place_for(key | 1U, level);
  if (moment == nullptr || level <= moment->record.live_bytes + level / kPartsOfNewHigh) return;
  *moment = {moment->key, {moment->record.place, walks_begun(), 0, level}, latest_python_stack, true};
  auto& levels = levels_at_moments[moment->record.place];
  for (const std::uint32_t number : std::span(large_sites).first(large_site_count)) {
    const CountedSite& site = counted_sites()[number];
    if (is_large_site(site) && moment->record.sites < levels.size())
      levels[moment->record.sites++] = {number, static_cast<std::uint32_t>(site.bytes / 1024)};
  }
}

}  // namespace

bool is_large_site(const CountedSite& site) {
  return site.kind < BlockKind::device_tensor && kPartsOfLargeSite * site.bytes >= touched_live_bytes();
}

bool was_large_site(const CountedSite& site) { return is_listed_as_large[number_of(site)]; }

/// One line may make small batches and large ones, and keep other things meanwhile.
void note_moment(const CountedSite& site, std::uint32_t python_stack) {
  if (!was_large_site(site) && is_large_site(site))
    is_listed_as_large[large_sites[large_site_count++] = number_of(site)] = true;
  latest_python_stack = python_stack;
  const auto size_class = std::bit_width(static_cast<std::uint64_t>(site.block_bytes) >> 20U);
  note_if_higher(mix(mix(1, python_stack), static_cast<std::uint64_t>(size_class)));
}

void note_moment_of_walk() { note_if_higher(mix(mix(2, 0), walks_begun())); }

std::uint32_t changed_moments() {
  return static_cast<std::uint32_t>(std::ranges::count(all_moments(), true, &HighMoment::has_changed));
}

void send_changed_moments(Connection& connection) {
  for (const HighMoment& moment : all_moments()) {
    if (!moment.has_changed) continue;
    connection.send(&moment.record, sizeof moment.record);
    send_python_stack(moment.python_stack, connection);
    connection.send(levels_at_moments[moment.record.place].data(), moment.record.sites * sizeof(SiteLevel));
  }
}

void mark_moments_as_sent() {
  for (HighMoment& moment : all_moments()) moment.has_changed = false;
}

void forget_moments_after_fork() {
  places_of_moments.clear();
  lowest_moment_bytes = 0;
}

}  // namespace memprobe::guard

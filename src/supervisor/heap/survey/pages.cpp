#include "supervisor/heap/survey/pages.h"

#include <map>
#include <set>

namespace memprobe::heap {
namespace {

std::int64_t bytes_of(Extent extent) { return static_cast<std::int64_t>(extent.size); }

}  // namespace

Pages::Pages(const MemoryImage& image) : regions_(image.regions()) {
  for (const Region& region : regions_) {
    if (region.backing != Backing::device) std::ranges::copy(image.touched_parts(region), std::back_inserter(touched_));
  }
}

Extent Pages::mapped_part_of(Extent extent) const {
  Extent mapped{extent.begin, 0};
  if (extent.end() < extent.begin) return mapped;
  visit_overlaps(regions_, extent,
                 [&](const Region&, Extent part) { mapped.size += part.begin == mapped.end() ? part.size : 0; });
  return mapped;
}

HeldAmount Pages::amount_in(Extent extent) const {
  HeldAmount amount{.bytes = bytes_of(extent)};
  visit_overlaps(regions_, extent, [&](const Region& region, Extent within) {
    amount.absent_bytes += bytes_of(within);
    if (region.backing == Backing::file) amount.mapped_bytes += bytes_of(within);
    if (region.backing == Backing::shared_memory) amount.shared_bytes += bytes_of(within);
    visit_overlaps(touched_, within, [&](const TouchedPages& pages, Extent part) {
      if (pages.is_resident) amount.absent_bytes -= bytes_of(part);
      if (pages.is_of_file || region.backing == Backing::shared_memory) return;
      if (region.backing == Backing::file) amount.mapped_bytes -= bytes_of(part);
      if (pages.is_shared) amount.shared_bytes += bytes_of(part);
    });
  });
  return amount;
}

std::int64_t Pages::resident_bytes_in(Extent extent) const {
  std::int64_t bytes = 0;
  visit_overlaps(touched_, extent,
                 [&](const TouchedPages& pages, Extent part) { bytes += pages.is_resident ? bytes_of(part) : 0; });
  return bytes;
}

std::vector<Extent> Pages::heap_places() const {
  std::vector<Extent> places;
  for (const Region& region : regions_) {
    if (region.backing != Backing::anonymous || !region.is_writable) continue;
    visit_overlaps(touched_, region, [&](const TouchedPages& pages, Extent part) {
      if (!pages.is_resident) return;
      if (places.empty() || places.back().end() != part.begin) places.push_back({part.begin, 0});
      places.back().size += part.size;
    });
  }
  return places;
}

/// A library has pages that the loader wrote and then closed. A file of data has none.
ResidentAccount Pages::account() const {
  ResidentAccount account;
  std::map<std::string_view, std::int64_t> written_bytes;
  std::set<std::string_view> libraries;
  for (const Region& region : regions_) {
    visit_overlaps(touched_, region, [&](const TouchedPages& pages, Extent part) {
      if (!pages.is_resident) return;
      account.resident_bytes += bytes_of(part);
      if (region.backing != Backing::file) return;
      (pages.is_of_file ? account.file_bytes : written_bytes[region.file]) += bytes_of(part);
      if (!pages.is_of_file && !region.is_writable) libraries.insert(region.file);
    });
  }
  for (const std::string_view library : libraries) account.static_bytes += written_bytes[library];
  return account;
}

}  // namespace memprobe::heap

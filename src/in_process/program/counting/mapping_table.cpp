#include "in_process/program/counting/mapping_table.h"

#include "in_process/program/counting/levels.h"
#include "in_process/program/counting/pages.h"
#include "in_process/program/counting/peak/moments.h"
#include "in_process/program/counting/sites.h"

namespace memprobe::guard {
namespace {

AddressRange overlap_of(AddressRange one, AddressRange other) {
  return {std::max(one.begin, other.begin), std::min(one.end, other.end)};
}

/// The clean pages of a file matter only where tensors stand on them.
MappedUse use_in(const Mapped& one, AddressRange part, PageMap& page_map) {
  if (part.begin >= part.end || (one.backing == Backing::file && one.block.role == Role::other)) return {};
  if (one.form == MappingSize::arena) return {static_cast<std::int64_t>(part.size())};
  if (!one.is_of_file()) return {touched_bytes(part)};
  const PageUse use = page_map.use_of(part);
  return {use.written_bytes + (one.backing == Backing::file_in_memory ? use.clean_bytes : 0), use.clean_bytes};
}

/// A file cannot grow beyond its size either, once it is being written to.
std::int64_t untouched_in(const Mapped& one) {
  const bool counts_in_full =
      one.is_of_file() ? one.use.touched != 0 && !counts_tests() : one.form == MappingSize::piece;
  return counts_in_full ? static_cast<std::int64_t>(one.block.size) - one.use.touched : 0;
}

/// By these the holders of a site's mappings are weighed.
std::int64_t weight_of(const Mapped& one) { return one.use.touched + (one.is_of_file() ? 0 : untouched_in(one)); }

void change_mapped_bytes(Counts& counts, const Mapped& one, std::int64_t touched, std::int64_t untouched,
                         std::int64_t blocks = 0) {
  count_at_site(counts, one.block, touched, blocks, untouched);
  change_live_bytes(touched, untouched);
  if (finds_peak() && one.block.site != kNoSite) note_if_large(counts, one.block.site);
}

void set_use(Counts& counts, Mapped& one, MappedUse use) {
  const Mapped before = one;
  one.use = {std::max<std::int64_t>(use.touched, 0), use.clean};
  one.block.bytes = weight_of(one);
  if (one.block.fork_depth == levels.fork_depth) one.touched_there = one.use.touched;
  const std::int64_t rise = one.use.touched - before.use.touched;
  counts.touched_since_moment += std::max<std::int64_t>(rise, 0);
  change_mapped_bytes(counts, one, rise, untouched_in(one) - untouched_in(before));
}

bool insert_mapped(Counts& counts, Mapped one) {
  const std::span<Mapped> all = counts.mappings();
  if (one.block.size == 0 || all.size() == counts.all_mappings.size()) return false;
  one.block.bytes = weight_of(one);
  Mapped* place = mapped_within(counts, {one.block.address, one.block.address}).data();
  std::copy_backward(place, all.data() + all.size(), all.data() + all.size() + 1);
  *place = one;
  counts.tables.mappings = {address_of(all.data()), all.size() + 1, sizeof one};
  return true;
}

/// Cuts a mapping at both ends of the pages. The larger side gets the rest of what was touched without being asked
/// about, since a reserve may be cut up piece by piece.
void cut(Counts& counts, Mapped& one, AddressRange pages, bool keeps_them) {
  PageMap page_map;
  const AddressRange middle = overlap_of(one.pages(), pages);
  const MappedUse use_in_middle = use_in(one, middle, page_map);
  if (use_in_middle.touched > one.use.touched) set_use(counts, one, use_in_middle);  // for the peak
  if (!keeps_them) note_moment_of_touches(counts);
  const Mapped old = one;
  std::copy(&one + 1, counts.all_mappings.data() + counts.tables.mappings.count--, &one);
  std::array parts{old.part({old.block.address, middle.begin}), old.part({middle.end, old.pages().end}),
                   old.part(middle)};
  auto& [smaller, larger, between] = parts;
  if (smaller.block.size > larger.block.size) std::swap(smaller, larger);
  smaller.use = use_in(old, smaller.pages(), page_map);
  between.use = use_in_middle;
  for (const auto bytes : {&MappedUse::touched, &MappedUse::clean}) {
    larger.use.*bytes = std::clamp<std::int64_t>(old.use.*bytes - between.use.*bytes - smaller.use.*bytes, 0,
                                                 static_cast<std::int64_t>(larger.block.size));
  }
  std::int64_t touched = -old.use.touched;
  std::int64_t untouched = -untouched_in(old);
  std::int64_t blocks = -1;
  for (const Mapped& part : std::span(parts).first(keeps_them ? 3 : 2)) {
    if (!insert_mapped(counts, part)) continue;
    ++blocks;
    touched += part.use.touched;
    untouched += untouched_in(part);
  }
  change_mapped_bytes(counts, old, touched, untouched, blocks);
}

}  // namespace

std::span<Mapped> mapped_within(Counts& counts, AddressRange pages) {
  const std::span<Mapped> all = counts.mappings();
  const auto first =
      std::ranges::partition_point(all, [&](const Mapped& one) { return one.pages().end <= pages.begin; });
  auto end = first;
  while (pages.begin < pages.end && end != all.end() && end->block.address < pages.end) ++end;
  return {first, end};
}

/// Python asks for an arena once all its others are full.
void add_mapping(Counts& counts, Mapped one, bool is_fresh) {
  PageMap page_map;
  if (one.form == MappingSize::newest_arena) {
    const std::uintptr_t last = std::exchange(counts.newest_arena, one.block.address);
    for (Mapped& full : mapped_within(counts, {last, last + 1})) {
      if (full.form != MappingSize::newest_arena) continue;
      full.form = MappingSize::arena;
      set_use(counts, full, use_in(full, full.pages(), page_map));
    }
  }
  one.use = !is_fresh || one.form == MappingSize::arena ? use_in(one, one.pages(), page_map) : MappedUse{};
  one.touched_there = one.use.touched;
  if (insert_mapped(counts, one)) change_mapped_bytes(counts, one, one.use.touched, untouched_in(one), 1);
}

std::optional<Mapped> remove_mapped_pages(Counts& counts, AddressRange pages) {
  std::optional<Mapped> last;
  for (std::span<Mapped> rest; !(rest = mapped_within(counts, pages)).empty(); cut(counts, rest.back(), pages, false))
    last = rest.back();
  return last;
}

void discard_mapped_pages(Counts& counts, AddressRange pages) {
  PageMap page_map;
  for (Mapped& one : mapped_within(counts, pages)) {
    if (one.form == MappingSize::arena) continue;
    const MappedUse gone = use_in(one, overlap_of(one.pages(), pages), page_map);
    set_use(counts, one, {one.use.touched - gone.touched, std::max<std::int64_t>(one.use.clean - gone.clean, 0)});
  }
}

Mapped* set_apart(Counts& counts, AddressRange pages) {
  const auto with_first = [&] { return mapped_within(counts, {pages.begin, pages.begin + 1}); };
  if (pages.begin >= pages.end || with_first().empty()) return nullptr;
  Mapped& whole = with_first()[0];
  // The room that is left is for real mappings.
  const bool has_room = 2 * counts.mappings().size() < counts.all_mappings.size();
  if (has_room && (whole.block.address < pages.begin || whole.pages().end > pages.end)) cut(counts, whole, pages, true);
  return with_first().data();
}

void recount_mappings(Counts& counts, MappingSize least) {
  for (Mapped& one : counts.mappings()) {
    if (one.form >= least && !one.is_of_file()) set_use(counts, one, {touched_bytes(one.pages())});
  }
}

void recount_files(Counts& counts) {
  PageMap page_map;
  for (Mapped& one : counts.mappings()) {
    if (one.is_of_file() && std::cmp_less(one.use.touched, one.block.size))
      set_use(counts, one, use_in(one, one.pages(), page_map));
  }
}

}  // namespace memprobe::guard

#include "in_process/program/counting/mapped_bytes.h"

#include <sys/mman.h>

#include "in_process/program/counting/growth/progress.h"
#include "in_process/program/counting/levels.h"
#include "in_process/program/counting/pauses.h"
#include "in_process/program/counting/resident.h"
#include "in_process/program/counting/test_memory.h"

namespace memprobe::guard {
namespace {

constexpr std::size_t kMostArenaBytes = std::size_t{1} << 20U;

AddressRange overlap_of(AddressRange one, AddressRange other) {
  return {std::max(one.begin, other.begin), std::min(one.end, other.end)};
}

std::int64_t touched_in(const Mapped& one, AddressRange part) {
  if (part.begin >= part.end) return 0;
  return one.form == MappingSize::arena ? static_cast<std::int64_t>(part.size()) : touched_bytes(part);
}

std::int64_t untouched_in(const Mapped& one) {
  return one.form == MappingSize::piece ? static_cast<std::int64_t>(one.block.size) - one.touched : 0;
}

void change_mapped_bytes(Counts& counts, const Mapped& one, std::int64_t touched, std::int64_t untouched,
                         std::int64_t blocks = 0) {
  count_at_site(counts, one.block, touched, blocks, untouched);
  change_live_bytes(touched, untouched);
}

void set_touched(Counts& counts, Mapped& one, std::int64_t bytes) {
  const Mapped before = one;
  one.touched = std::max<std::int64_t>(bytes, 0);
  one.block.bytes = one.touched + untouched_in(one);
  if (one.block.fork_depth == levels.fork_depth) one.touched_there = one.touched;
  change_mapped_bytes(counts, one, one.touched - before.touched, untouched_in(one) - untouched_in(before));
}

bool insert_mapped(Counts& counts, Mapped one) {
  const std::span<Mapped> all = counts.mappings();
  if (one.block.size == 0 || all.size() == counts.all_mappings.size()) return false;
  one.block.bytes = one.touched + untouched_in(one);
  Mapped* place = mapped_within(counts, {one.block.address, one.block.address}).data();
  std::copy_backward(place, all.data() + all.size(), all.data() + all.size() + 1);
  *place = one;
  counts.tables.mappings = {address_of(all.data()), all.size() + 1, sizeof one};
  return true;
}

/// Takes the pages out, and keeps what lies on each side of them. The larger side gets the rest of what was touched,
/// since a reserve may be cut up piece by piece.
void cut_out(Counts& counts, Mapped& one, AddressRange pages) {
  const AddressRange gone = overlap_of(one.pages(), pages);
  const std::int64_t touched_gone = touched_in(one, gone);
  if (touched_gone > one.touched) set_touched(counts, one, touched_gone);  // for the peak
  const Mapped old = one;
  std::copy(&one + 1, counts.all_mappings.data() + counts.tables.mappings.count--, &one);
  std::array sides{old, old};
  sides[0].block.size = gone.begin - old.block.address;
  sides[1].block.address = gone.end;
  sides[1].block.size = old.pages().end - gone.end;
  if (sides[0].block.size > sides[1].block.size) std::swap(sides[0], sides[1]);
  sides[0].touched = touched_in(old, sides[0].pages());
  sides[1].touched = std::clamp<std::int64_t>(old.touched - touched_gone - sides[0].touched, 0,
                                              static_cast<std::int64_t>(sides[1].block.size));
  std::int64_t touched = -old.touched;
  std::int64_t untouched = -untouched_in(old);
  std::int64_t blocks = -1;
  for (const Mapped& side : sides) {
    if (!insert_mapped(counts, side)) continue;
    ++blocks;
    touched += side.touched;
    untouched += untouched_in(side);
  }
  change_mapped_bytes(counts, old, touched, untouched, blocks);
}

void recount_if_due(Counts& counts) {
  counts.time_for_mappings.run_if_due([&] {
    if (const std::int64_t faults = page_faults(); std::exchange(counts.faults_at_recount, faults) == faults) return;
    recount_mappings(counts, MappingSize::piece);
    if (finds_peak()) own_resident_bytes();  // for its highest
  });
}

/// Returns its site.
std::uint32_t count_mapped(Mapped one, const std::optional<SiteKey>& key, bool is_fresh) {
  const OwnWork own_work;
  one.block.fork_depth = levels.fork_depth;
  one.touched_there = one.touched = !is_fresh || one.form == MappingSize::arena ? touched_in(one, one.pages()) : 0;
  with_counts([&](Counts& counts) {
    one.block.made_at = counts.progress_ever();
    if (key) one.block.site = number_of_site(counts, *key);
    if (one.block.site != kNoSite) {
      CountedSite& site = counts.all_sites[one.block.site];
      site.block_bytes = static_cast<std::int64_t>(one.block.size);
      if (finds_peak()) note_allocating_stack(site.python_stack);
    }
    if (insert_mapped(counts, one)) change_mapped_bytes(counts, one, one.touched, untouched_in(one), 1);
  });
  return one.block.site;
}

}  // namespace

bool counts_mappings_of(const LibraryInfo& caller) {
  return &caller != &library_of(platform_malloc()) || caller.role == LibraryRole::libc;
}

std::span<Mapped> mapped_within(Counts& counts, AddressRange pages) {
  const std::span<Mapped> all = counts.mappings();
  const auto first =
      std::ranges::partition_point(all, [&](const Mapped& one) { return one.pages().end <= pages.begin; });
  auto end = first;
  while (pages.begin < pages.end && end != all.end() && end->block.address < pages.end) ++end;
  return {first, end};
}

void count_new_mapping(AddressRange pages, int protection, int flags, const LibraryInfo& caller) {
  const SavedErrno saved_errno;
  count_unmapped(pages);
  const bool is_private = (flags & MAP_SHARED) == 0;
  const bool is_writable = (protection & PROT_WRITE) != 0;
  const bool is_pythons = caller.role == LibraryRole::interpreter;
  const bool tensor = (caller.role == LibraryRole::c10 || caller.role == LibraryRole::torch_cpu) && !is_private;
  // The blocks of these two allocators are counted one by one.
  const bool is_allocators = caller.role == LibraryRole::c10 || &caller == &library_of(platform_malloc());
  const bool is_memory = (flags & MAP_ANONYMOUS) != 0 && (is_writable || protection == PROT_NONE) && !is_allocators;
  if (!(tensor || is_memory) || caller.role == LibraryRole::memprobe) return;
  const BlockKind kind = tensor ? BlockKind::tensor : BlockKind::mapping;
  const bool at_work = count_progress(kind, pages.size());
  Mapped one{
      .is_used = 1,
      .block = {.address = pages.begin,
                .size = pages.size(),
                .site = kNoSite,
                .kind = kind,
                .role = tensor ? Role::tensors : Role::other,
                .maker = is_pythons && is_private ? Maker::python_pool : (tensor ? Maker::objects : Maker::native)},
      .form = MappingSize::pool,
      .is_private = is_private};
  // As they load, libraries reserve far more than they will touch, such as a buffer for each core.
  if (tensor || (at_work && is_writable && pages.size() <= kMostPieceBytes)) one.form = MappingSize::piece;
  if (is_pythons && is_writable && pages.size() <= kMostArenaBytes) one.form = MappingSize::arena;
  std::optional<SiteKey> key;
  if (at_work || (under_test && one.form == MappingSize::pool)) {
    const OwnWork own_work;
    key = current_site_key(kind, at_work ? stacks_for(pages.size()) : SiteStacks::native);
    one.block.tag = tag_for_test(kind, &caller);
  }
  const std::uint32_t site = count_mapped(one, key, !tensor && (flags & MAP_POPULATE) == 0);
  after_new_block({.address = pages.begin,
                   .size = pages.size(),
                   .kind = kind,
                   .may_wait = at_work && (tensor || caller.owner != Owner::libtorch),
                   .site = site});
}

std::optional<Mapped> count_unmapped(AddressRange pages) {
  const OwnWork own_work;
  std::optional<Mapped> last;
  with_counts([&](Counts& counts) {
    if (pages.size() > kMostPieceBytes) recount_if_due(counts);  // the peak may end here
    for (std::span<Mapped> rest; !(rest = mapped_within(counts, pages)).empty(); cut_out(counts, rest.back(), pages))
      last = rest.back();
  });
  return last;
}

void count_remapped(AddressRange pages, Mapped earlier) {
  count_unmapped(pages);
  if (earlier.is_private && pages.size() > kMostPieceBytes) earlier.form = MappingSize::pool;
  earlier.block.address = pages.begin;
  earlier.block.size = pages.size();
  count_mapped(earlier, std::nullopt, false);
}

void count_discarded(AddressRange pages) {
  const OwnWork own_work;
  with_counts([&](Counts& counts) {
    if (!mapped_within(counts, pages).empty()) recount_if_due(counts);  // the peak may end here
    for (Mapped& one : mapped_within(counts, pages)) {
      if (one.form != MappingSize::arena)
        set_touched(counts, one, one.touched - touched_bytes(overlap_of(one.pages(), pages)));
    }
  });
}

void recount_for_peak() {
  if (in_allocator) return;
  const OwnWork own_work;
  with_counts(recount_if_due);
}

void recount_mappings(Counts& counts, MappingSize least) {
  for (Mapped& one : counts.mappings()) {
    if (one.form >= least) set_touched(counts, one, touched_bytes(one.pages()));
  }
}

}  // namespace memprobe::guard

#include "in_process/program/memory/mapped_bytes.h"

#include <sys/mman.h>

#include <utility>

#include "in_process/program/holders/walks.h"
#include "in_process/program/memory/counting.h"
#include "in_process/program/memory/peak.h"
#include "in_process/program/memory/resident.h"
#include "in_process/program/memory/time_share.h"
#include "in_process/program/pytest/test_memory.h"

namespace memprobe::guard {
namespace {

constexpr std::size_t kMostArenaBytes = std::size_t{1} << 20U;

struct Mapped {
  AddressRange pages;
  MappingUse use;
  std::int64_t touched;
  std::uint32_t made_at_depth;
  std::int64_t touched_there;  ///< by the process that made it
  std::uint64_t progress;      ///< as it was made

  [[nodiscard]] AddressRange within(AddressRange other) const {
    return {std::max(pages.begin, other.begin), std::min(pages.end, other.end)};
  }
  [[nodiscard]] std::int64_t touched_in(AddressRange part) const {
    if (part.begin >= part.end) return 0;
    return use.size == MappingSize::arena ? static_cast<std::int64_t>(part.size()) : touched_bytes(part);
  }
  [[nodiscard]] std::int64_t untouched() const {
    return use.size == MappingSize::piece ? static_cast<std::int64_t>(pages.size()) - touched : 0;
  }
};

/// In the order of their addresses. `history_mutex` guards them. An allocator may hold a lock of its own as it unmaps,
/// which a fork takes after ours, so the wait for ours has a limit.
constinit std::array<Mapped, 65'536> mapped{};
constinit std::size_t mapped_count = 0;

std::span<Mapped> all_mapped() { return std::span(mapped).first(mapped_count); }

Mapped* first_ending_after(std::uintptr_t address) {
  return std::partition_point(mapped.data(), mapped.data() + mapped_count,
                              [&](const Mapped& one) { return one.pages.end <= address; });
}

std::span<Mapped> mapped_within(AddressRange pages) {
  Mapped* const first = first_ending_after(pages.begin);
  Mapped* end = first;
  while (pages.begin < pages.end && end != mapped.data() + mapped_count && end->pages.begin < pages.end) ++end;
  return {first, end};
}

void change_mapped_bytes(const MappingUse& use, std::int64_t touched, std::int64_t untouched, std::int64_t blocks = 0) {
  count_in_role(use.site, use.role, touched, blocks);
  change_live_bytes(touched, untouched);
  change_held_bytes(use.site, touched + untouched);
  count_for_test(use.tag, touched + untouched);
}

void set_touched(Mapped& one, std::int64_t bytes) {
  const Mapped before = one;
  one.touched = std::max<std::int64_t>(bytes, 0);
  if (one.made_at_depth == fork_depth) one.touched_there = one.touched;
  change_mapped_bytes(one.use, one.touched - before.touched, one.untouched() - before.untouched());
}

bool insert_mapped(const Mapped& one) {
  if (one.pages.begin >= one.pages.end || mapped_count == mapped.size()) return false;
  Mapped* place = first_ending_after(one.pages.begin);
  std::copy_backward(place, mapped.data() + mapped_count, mapped.data() + mapped_count + 1);
  *place = one;
  ++mapped_count;
  return true;
}

/// Takes the pages out, and keeps what lies on each side of them. The larger side gets the rest of what was touched,
/// since a reserve may be cut up piece by piece.
void cut_out(Mapped& one, AddressRange pages) {
  const AddressRange gone = one.within(pages);
  const std::int64_t touched_gone = one.touched_in(gone);
  if (touched_gone > one.touched) set_touched(one, touched_gone);  // for the peak
  const Mapped old = one;
  std::copy(&one + 1, mapped.data() + mapped_count--, &one);
  std::array sides{old, old};
  sides[0].pages.end = gone.begin;
  sides[1].pages.begin = gone.end;
  if (sides[0].pages.size() > sides[1].pages.size()) std::swap(sides[0], sides[1]);
  sides[0].touched = old.touched_in(sides[0].pages);
  sides[1].touched = std::clamp<std::int64_t>(old.touched - touched_gone - sides[0].touched, 0,
                                              static_cast<std::int64_t>(sides[1].pages.size()));
  std::int64_t touched = -old.touched;
  std::int64_t untouched = -old.untouched();
  std::int64_t blocks = -1;
  for (const Mapped& side : sides) {
    if (!insert_mapped(side)) continue;
    ++blocks;
    touched += side.touched;
    untouched += side.untouched();
  }
  change_mapped_bytes(old.use, touched, untouched, blocks);
}

void recount_if_due() {
  static constinit TimeShare share(10);
  static constinit std::int64_t faults_then = 0;
  share.run_if_due([] {
    if (const std::int64_t faults = page_faults(); std::exchange(faults_then, faults) == faults) return;
    recount_mappings(MappingSize::piece);
    if (finds_peak()) own_resident_bytes();  // for its highest
  });
}

void count_mapped(AddressRange pages, MappingUse use, bool is_fresh) {
  const RecursionGuard guard;
  Mapped one{pages, use, 0, fork_depth};
  if (!is_fresh || use.size == MappingSize::arena) one.touched_there = one.touched = one.touched_in(pages);
  const PatientLock lock(history_mutex());
  if (!lock) return;
  one.progress = progress_ever();
  if (use.site != nullptr) use.site->block_bytes = static_cast<std::int64_t>(pages.size());
  if (use.site != nullptr && finds_peak()) note_allocating_stack(use.site->python_stack);
  if (insert_mapped(one)) change_mapped_bytes(use, one.touched, one.untouched(), 1);
}

}  // namespace

bool counts_mappings() { return counts_bytes() && !in_allocator; }

void count_new_mapping(AddressRange pages, int protection, int flags, const LibraryInfo& caller) {
  const SavedErrno saved_errno;
  count_unmapped(pages);
  const bool is_private = (flags & MAP_SHARED) == 0;
  const bool is_writable = (protection & PROT_WRITE) != 0;
  const bool tensor = (caller.role == LibraryRole::c10 || caller.role == LibraryRole::torch_cpu) && !is_private;
  // The blocks of these two allocators are counted one by one.
  const bool is_allocators = caller.role == LibraryRole::c10 || &caller == &library_of(platform_malloc());
  const bool is_memory = (flags & MAP_ANONYMOUS) != 0 && (is_writable || protection == PROT_NONE) && !is_allocators;
  if (!(tensor || is_memory) || caller.role == LibraryRole::memprobe) return;
  const BlockKind kind = tensor ? BlockKind::tensor : BlockKind::mapping;
  const bool at_work = count_progress(kind, pages.size());
  MappingUse use{nullptr, MappingSize::pool, is_private, caller.role == LibraryRole::interpreter,
                 tensor ? Role::tensors : Role::other};
  // As they load, libraries reserve far more than they will touch, such as a buffer for each core.
  if (tensor || (at_work && is_writable && pages.size() <= kMostPieceBytes)) use.size = MappingSize::piece;
  if (use.is_pythons && is_writable && pages.size() <= kMostArenaBytes) use.size = MappingSize::arena;
  if (at_work || (under_test && use.size == MappingSize::pool)) {
    const RecursionGuard guard;
    use.site = at_work ? current_counted_site(kind, pages.size()) : find_counted_site(kind, SiteStacks::native);
    use.tag = tag_for_test(kind, &caller);
  }
  count_mapped(pages, use, !tensor && (flags & MAP_POPULATE) == 0);
  if (use.site != nullptr && at_work) walk_if_peak_rose(bytes_at(pages.begin), *use.site);
  if (use.site != nullptr) tell_peak_if_due(*use.site);
}

std::optional<MappingUse> count_unmapped(AddressRange pages) {
  const SavedErrno saved_errno;
  const RecursionGuard guard;
  const PatientLock lock(history_mutex());
  std::optional<MappingUse> use;
  if (!lock) return use;
  if (pages.size() > kMostPieceBytes) recount_if_due();  // the peak may end here
  for (std::span<Mapped> rest; !(rest = mapped_within(pages)).empty(); cut_out(rest.back(), pages))
    use = rest.back().use;
  return use;
}

void count_remapped(AddressRange pages, MappingUse use) {
  const SavedErrno saved_errno;
  count_unmapped(pages);
  if (use.is_private && pages.size() > kMostPieceBytes) use.size = MappingSize::pool;
  count_mapped(pages, use, false);
}

void count_discarded(AddressRange pages) {
  const SavedErrno saved_errno;
  const RecursionGuard guard;
  const PatientLock lock(history_mutex());
  if (!lock || mapped_within(pages).empty()) return;
  recount_if_due();  // the peak may end here
  for (Mapped& one : mapped_within(pages)) {
    if (one.use.size != MappingSize::arena) set_touched(one, one.touched - touched_bytes(one.within(pages)));
  }
}

void give_mapping_role(const void* block, Role role) {
  const RecursionGuard guard;
  const Lock lock(history_mutex());
  for (Mapped& one : mapped_within({address_of(block), address_of(block) + 1})) {
    if (one.use.role != Role::tensors) continue;
    change_role_at_peak(one.use.site, one.use.role, role, one.touched, 1);
    count_in_role(one.use.site, one.use.role, -one.touched, -1);
    count_in_role(one.use.site, one.use.role = role, one.touched, 1);
  }
}

void recount_for_peak() {
  if (in_allocator) return;
  const SavedErrno saved_errno;
  const RecursionGuard guard;
  if (const PatientLock lock(history_mutex()); lock) recount_if_due();
}

void recount_mappings(MappingSize least) {
  for (Mapped& one : all_mapped()) {
    if (one.use.size >= least) set_touched(one, touched_bytes(one.pages));
  }
}

std::int64_t touched_private_bytes() {
  std::int64_t bytes = 0;
  for (const Mapped& one : all_mapped()) bytes += one.use.is_private ? one.touched : 0;
  return bytes;
}

void visit_counted_mappings(void (*visit)(const LiveBlock&)) {
  for (const Mapped& one : all_mapped())
    visit({one.pages, one.touched + one.untouched(), one.use.site, one.use.size == MappingSize::arena, one.use.role,
           one.progress, one.use.tag});
}

/// The kernel takes a while for each page, so it is asked about evenly spaced pieces. A free-threaded Python fills its
/// one large pool from the start, and a child may be the first to touch the pages beyond.
void count_copied_arenas(const PageMap& page_map) {
  constexpr std::size_t kPieceBytes = 65'536;
  constexpr std::size_t kMostPieces = 256;
  const auto inherited = [](const Mapped& one) {
    const bool holds_objects = one.use.is_pythons && one.use.is_private && one.made_at_depth < fork_depth;
    const auto bytes = static_cast<std::size_t>(holds_objects ? one.touched_there : 0);
    return one.within({0, one.pages.begin + bytes});
  };
  std::size_t bytes = 0;
  for (const Mapped& one : all_mapped()) bytes += inherited(one).size();
  const std::size_t one_in = bytes / kPieceBytes / kMostPieces | 1U;
  std::size_t pieces = 0;
  for (const Mapped& one : all_mapped()) {
    const AddressRange pages = inherited(one);
    for (std::uintptr_t at = pages.begin; at < pages.end; at += kPieceBytes) {
      if (pieces++ % one_in != 0) continue;
      const std::int64_t unshared = page_map.unshared_bytes({at, std::min(at + kPieceBytes, pages.end)});
      add_bytes_beside(one.use.site, BlockKind::copied, unshared * static_cast<std::int64_t>(one_in));
    }
  }
}

}  // namespace memprobe::guard

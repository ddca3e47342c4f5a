#include "in_process/program/counting/mapped_bytes.h"

#include <sys/mman.h>

#include "in_process/program/counting/growth/births.h"
#include "in_process/program/counting/growth/progress.h"
#include "in_process/program/counting/levels.h"
#include "in_process/program/counting/mapping_table.h"
#include "in_process/program/counting/pauses.h"
#include "in_process/program/counting/peak/resident_moments.h"
#include "in_process/program/counting/test_memory.h"

namespace memprobe::guard {
namespace {

constexpr std::size_t kMostArenaBytes = std::size_t{1} << 20U;

/// Returns its site.
std::uint32_t count_mapped(Mapped one, const std::optional<SiteKey>& key, const FileName* file, bool is_fresh) {
  one.block.fork_depth = levels.fork_depth;
  with_counts([&](Counts& counts) {
    one.block.made_at = counts.progress_ever();
    if (file != nullptr) one.file = number_of_file(counts, *file);
    if (key) one.block.site = number_of_site(counts, *key);
    if (one.block.site != kNoSite) {
      CountedSite& site = counts.all_sites[one.block.site];
      site.block_bytes = static_cast<std::int64_t>(one.block.size);
      if (finds_peak()) note_allocating_stack(site.python_stack);
    }
    add_mapping(counts, one, is_fresh);
  });
  return one.block.site;
}

/// As they load, libraries reserve far more than they will touch, such as a buffer for each core. The program's own
/// shared memory has the size that it chose.
MappingSize form_of(const Mapped& one, bool is_writable, bool is_pythons, bool at_work) {
  if (one.is_of_file()) return MappingSize::pool;
  if (one.block.maker == Maker::python_pool && is_writable && one.block.size <= kMostArenaBytes)
    return counts_tests() ? MappingSize::arena : MappingSize::newest_arena;
  const bool is_programs =
      one.block.kind == BlockKind::tensor || (is_pythons && one.backing == Backing::shared_memory && !counts_tests());
  return is_programs || (at_work && is_writable && one.block.size <= kMostPieceBytes) ? MappingSize::piece
                                                                                      : MappingSize::pool;
}

bool is_mmap_module(const LibraryInfo& caller) {
  return caller.path != nullptr && std::string_view(caller.path).find("/lib-dynload/mmap.") != std::string_view::npos;
}

Maker maker_of_mapping(bool is_pythons, bool is_own, bool is_tensor) {
  if (is_pythons && is_own) return Maker::python_pool;
  return is_pythons || is_tensor ? Maker::objects : Maker::native;
}

bool has_file_within(AddressRange pages) {
  bool found = false;
  with_counts([&](Counts& counts) {
    found = std::ranges::any_of(mapped_within(counts, pages), [](const Mapped& one) { return one.is_of_file(); });
  });
  return found;
}

}  // namespace

bool counts_mappings_of(const LibraryInfo& caller) {
  return &caller != &library_of(platform_malloc()) || caller.role == LibraryRole::libc;
}

void count_new_mapping(AddressRange pages, const MapRequest& request, const LibraryInfo& caller) {
  const SavedErrno saved_errno;
  count_unmapped(pages);
  const std::optional<Backing> backing = backing_of(request);
  if (!backing || caller.role == LibraryRole::memprobe) return;
  const bool is_own = backing == Backing::own_memory;
  const bool is_writable = (request.protection & PROT_WRITE) != 0;
  // The blocks of these two allocators are counted one by one.
  const bool is_allocators = caller.role == LibraryRole::c10 || &caller == &library_of(platform_malloc());
  if (is_own && (is_allocators || !(is_writable || request.protection == PROT_NONE))) return;
  const bool is_pythons = caller.role == LibraryRole::interpreter || (!is_own && is_mmap_module(caller));
  const bool tensor = (caller.role == LibraryRole::c10 || caller.role == LibraryRole::torch_cpu) && !is_own;
  const BlockKind kind = tensor ? BlockKind::tensor : BlockKind::mapping;
  const bool at_work = count_progress(kind, pages.size());
  Mapped one{.is_used = 1,
             .block = {.address = pages.begin,
                       .size = pages.size(),
                       .site = kNoSite,
                       .kind = kind,
                       .role = tensor ? Role::tensors : Role::other,
                       .maker = maker_of_mapping(is_pythons, is_own, tensor)},
             .backing = *backing};
  one.form = form_of(one, is_writable, is_pythons, at_work);
  if (backing == Backing::shared_memory && (request.flags & MAP_ANONYMOUS) == 0) note_segment(request.file);
  if (!is_own) levels.may_have_mapped_tensors = true;
  std::uint32_t site = kNoSite;
  {
    const OwnWork own_work;
    std::optional<SiteKey> key;
    if (at_work || (under_test && one.form == MappingSize::pool)) {
      key = current_site_key(kind, at_work ? stacks_for(pages.size()) : SiteStacks::native);
      one.block.tag = tag_for_test(kind, &caller, one.form == MappingSize::arena);
    }
    const bool is_named = one.is_of_file() && finds_peak();
    const FileName name = is_named ? name_of_file(request.file) : FileName{};
    const bool is_fresh = backing != Backing::shared_memory && (request.flags & MAP_POPULATE) == 0;
    site = count_mapped(one, key, is_named ? &name : nullptr, is_fresh);
  }
  after_new_block({.address = pages.begin,
                   .size = one.is_of_file() ? 0 : pages.size(),
                   .kind = kind,
                   .may_wait = at_work && (tensor || caller.owner != Owner::libtorch),
                   .site = site});
}

std::optional<Mapped> count_unmapped(AddressRange pages) {
  const OwnWork own_work;
  if (pages.size() > kMostPieceBytes) before_fall(has_file_within(pages));
  std::optional<Mapped> last;
  with_counts([&](Counts& counts) { last = remove_mapped_pages(counts, pages); });
  return last;
}

void count_detached(std::uintptr_t address) {
  AddressRange pages{address, address};
  with_counts([&](Counts& counts) {
    for (const Mapped& one : mapped_within(counts, {address, UINTPTR_MAX})) {
      if (one.block.address != pages.end || (one.block.address != address && !one.continues_another)) break;
      pages.end = one.pages().end;
    }
  });
  count_unmapped(pages);
}

void count_remapped(AddressRange pages, Mapped earlier) {
  count_unmapped(pages);
  const OwnWork own_work;
  if (earlier.backing == Backing::own_memory && pages.size() > kMostPieceBytes) earlier.form = MappingSize::pool;
  earlier.block.address = pages.begin;
  earlier.block.size = pages.size();
  count_mapped(earlier, std::nullopt, nullptr, false);
}

void count_discarded(AddressRange pages) {
  const OwnWork own_work;
  bool is_counted = false;
  with_counts([&](Counts& counts) { is_counted = !mapped_within(counts, pages).empty(); });
  if (!is_counted) return;
  before_fall(false);
  with_counts([&](Counts& counts) { discard_mapped_pages(counts, pages); });
}

}  // namespace memprobe::guard

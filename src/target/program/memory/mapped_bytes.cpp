#include "target/program/memory/mapped_bytes.h"

#include <sys/mman.h>

#include <cerrno>

#include "target/program/memory/counting.h"
#include "target/program/runtime/process.h"

namespace memprobe::guard {
namespace {

/// A larger mapping of the interpreter's is a reserve, whose pages a child may be the first to touch.
constexpr std::size_t kMostArenaBytes = std::size_t{1} << 20U;

struct Mapped {
  std::uintptr_t begin;
  std::uintptr_t end;
  CountedSite* site;
  std::uint32_t made_at_depth;
  bool is_arena;  ///< of Python's, so it was filled as it was made
};

/// In the order of their addresses. `history_mutex` guards them.
constinit std::array<Mapped, 65'536> mapped{};
constinit std::size_t mapped_count = 0;

Mapped* first_ending_after(std::uintptr_t address) {
  return std::partition_point(mapped.data(), mapped.data() + mapped_count,
                              [&](const Mapped& one) { return one.end <= address; });
}

void change_mapped_bytes(CountedSite* site, std::int64_t bytes) {
  change_live_bytes(bytes);
  change_held_bytes(site, bytes);
}

bool insert_mapped(const Mapped& pages) {
  if (pages.begin >= pages.end || mapped_count == mapped.size()) return false;
  Mapped* place = first_ending_after(pages.begin);
  std::copy_backward(place, mapped.data() + mapped_count, mapped.data() + mapped_count + 1);
  *place = pages;
  ++mapped_count;
  return true;
}

}  // namespace

bool counts_mappings() { return counts_bytes() && !in_allocator; }

void count_mapped(AddressRange pages, CountedSite* site, bool is_arena) {
  count_unmapped(pages);
  const RecursionGuard guard;
  const Lock lock(history_mutex());
  if (insert_mapped({pages.begin, pages.end, site, fork_depth, is_arena}))
    change_mapped_bytes(site, static_cast<std::int64_t>(pages.size()));
}

std::optional<CountedSite*> count_unmapped(AddressRange pages) {
  const RecursionGuard guard;
  const Lock lock(history_mutex());
  std::optional<Mapped> old;
  for (Mapped* one = first_ending_after(pages.begin);
       pages.begin < pages.end && one != mapped.data() + mapped_count && one->begin < pages.end;
       one = first_ending_after(pages.begin)) {
    old = *one;
    std::copy(one + 1, mapped.data() + mapped_count--, one);
    insert_mapped({old->begin, pages.begin, old->site, old->made_at_depth, old->is_arena});
    insert_mapped({pages.end, old->end, old->site, old->made_at_depth, old->is_arena});
    const std::size_t bytes = std::min(old->end, pages.end) - std::max(old->begin, pages.begin);
    change_mapped_bytes(old->site, -static_cast<std::int64_t>(bytes));
  }
  return old ? std::optional(old->site) : std::nullopt;
}

void count_new_mapping(AddressRange pages, int protection, int flags, const LibraryInfo& caller) {
  const SavedErrno saved_errno;
  count_unmapped(pages);
  const bool tensor =
      (caller.role == LibraryRole::c10 || caller.role == LibraryRole::torch_cpu) && (flags & MAP_SHARED) != 0;
  const bool is_memory = (flags & MAP_ANONYMOUS) != 0 && (protection & PROT_WRITE) != 0;
  if (!(tensor || is_memory) || caller.role == LibraryRole::memprobe) return;
  CountedSite* site = nullptr;
  const BlockKind kind = tensor ? BlockKind::tensor : BlockKind::mapping;
  if (count_progress(kind)) {
    const RecursionGuard guard;
    site = current_counted_site(kind);
  } else if (caller.owner != Owner::runtime) {
    return;  // as they load, libraries reserve far more than they will touch, such as a buffer for each core
  }
  count_mapped(pages, site, caller.role == LibraryRole::interpreter && pages.size() <= kMostArenaBytes);
}

/// The kernel takes a while for each page, so it is asked about evenly spaced pieces.
void count_copied_arenas(const PageMap& page_map) {
  constexpr std::size_t kPieceBytes = 65'536;
  constexpr std::size_t kMostPieces = 256;
  const auto is_inherited = [](const Mapped& one) { return one.is_arena && one.made_at_depth < fork_depth; };
  const std::span all = std::span(mapped).first(mapped_count);
  std::size_t bytes = 0;
  for (const Mapped& one : all) bytes += is_inherited(one) ? one.end - one.begin : 0;
  const std::size_t one_in = bytes / kPieceBytes / kMostPieces | 1U;
  std::size_t pieces = 0;
  for (const Mapped& one : all) {
    for (std::uintptr_t at = one.begin; is_inherited(one) && at < one.end; at += kPieceBytes) {
      if (pieces++ % one_in != 0) continue;
      const std::int64_t unshared = page_map.unshared_bytes({at, std::min(at + kPieceBytes, one.end)});
      add_copied_bytes(one.site, unshared * static_cast<std::int64_t>(one_in));
    }
  }
}

}  // namespace memprobe::guard

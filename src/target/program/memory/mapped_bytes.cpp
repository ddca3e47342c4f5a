#include "target/program/memory/mapped_bytes.h"

#include <sys/mman.h>

#include <cerrno>

#include "target/program/memory/counting.h"
#include "target/program/runtime/process.h"

namespace memprobe::guard {
namespace {

struct Mapped {
  std::uintptr_t begin;
  std::uintptr_t end;
  CountedSite* site;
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

void count_mapped(AddressRange pages, CountedSite* site) {
  count_unmapped(pages);
  const RecursionGuard guard;
  const Lock lock(history_mutex());
  if (insert_mapped({pages.begin, pages.end, site})) change_mapped_bytes(site, static_cast<std::int64_t>(pages.size()));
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
    insert_mapped({old->begin, pages.begin, old->site});
    insert_mapped({pages.end, old->end, old->site});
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
  if (count_progress(tensor)) {
    const RecursionGuard guard;
    site = current_counted_site(tensor ? BlockKind::tensor : BlockKind::mapping);
  } else if (caller.owner != Owner::runtime) {
    return;  // as they load, libraries reserve far more than they will touch, such as a buffer for each core
  }
  count_mapped(pages, site);
}

}  // namespace memprobe::guard

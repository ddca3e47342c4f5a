// Memory that bypasses malloc: Python's arenas for small objects, tensors in shared memory, and libraries' own pools.

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdarg>

#include "target/program/memory/counting.h"
#include "target/program/runtime/libraries.h"
#include "target/program/runtime/process.h"

namespace memprobe::guard {
namespace {

struct Mapped {
  std::uintptr_t begin;
  std::uintptr_t end;
  Holder* holder;
};

/// In the order of their addresses. `history_mutex` guards them.
constinit std::array<Mapped, 65'536> mapped{};
constinit std::size_t mapped_count = 0;

// An allocator maps memory before dlsym can be used. Until these are set, the system is called directly.
constinit decltype(::mmap)* next_mmap = nullptr;
constinit decltype(::munmap)* next_munmap = nullptr;
constinit decltype(::mremap)* next_mremap = nullptr;

[[gnu::constructor]] void find_mapping_functions() {
  next_function(next_mmap, "mmap");
  next_function(next_munmap, "munmap");
  next_function(next_mremap, "mremap");
}

bool counts_mappings() { return counts_bytes() && !in_allocator; }

Mapped pages_at(const void* address, std::size_t bytes) {
  return {address_of(address), address_of(address) + align_up(bytes, static_cast<std::size_t>(getpagesize()))};
}

Mapped* first_ending_after(std::uintptr_t address) {
  return std::partition_point(mapped.data(), mapped.data() + mapped_count,
                              [&](const Mapped& one) { return one.end <= address; });
}

void change_mapped_bytes(Holder* holder, std::int64_t bytes) {
  change_live_bytes(bytes);
  change_held_bytes(holder, bytes);
}

bool insert_mapped(const Mapped& pages) {
  if (pages.begin >= pages.end || mapped_count == mapped.size()) return false;
  Mapped* place = first_ending_after(pages.begin);
  std::copy_backward(place, mapped.data() + mapped_count, mapped.data() + mapped_count + 1);
  *place = pages;
  ++mapped_count;
  return true;
}

void count_mapped(const Mapped& pages) {
  const Setting busy(in_allocator, true);
  const Lock lock(history_mutex());
  if (insert_mapped(pages)) change_mapped_bytes(pages.holder, static_cast<std::int64_t>(pages.end - pages.begin));
}

/// Returns the last of the counted mappings that the pages were part of.
std::optional<Mapped> count_unmapped(const Mapped& pages) {
  const Setting busy(in_allocator, true);
  const Lock lock(history_mutex());
  std::optional<Mapped> old;
  for (Mapped* next = first_ending_after(pages.begin);
       pages.begin < pages.end && next != mapped.data() + mapped_count && next->begin < pages.end;
       next = first_ending_after(pages.begin)) {
    old = *next;
    std::copy(next + 1, mapped.data() + mapped_count--, next);
    insert_mapped({old->begin, pages.begin, old->holder});
    insert_mapped({pages.end, old->end, old->holder});
    const std::size_t bytes = std::min(old->end, pages.end) - std::max(old->begin, pages.begin);
    change_mapped_bytes(old->holder, -static_cast<std::int64_t>(bytes));
  }
  return old;
}

void count_new_mapping(Mapped pages, int protection, int flags, const void* caller) {
  const Setting keep_errno(errno, errno);
  count_unmapped(pages);
  const LibraryInfo& library = library_of(caller);
  const bool tensor = library.is_c10_or_torch && (flags & MAP_SHARED) != 0;
  const bool is_memory = (flags & MAP_ANONYMOUS) != 0 && (protection & PROT_WRITE) != 0;
  if (!(tensor || is_memory) || library.is_memprobe) return;
  if (count_progress(tensor)) {
    const Setting busy(in_allocator, true);
    pages.holder = current_holder(tensor ? BlockKind::tensor : BlockKind::mapping);
  } else if (library.owner != Owner::runtime) {
    return;  // as they load, libraries reserve far more than they will touch, such as a buffer for each core
  }
  count_mapped(pages);
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" void* mmap(void* address, std::size_t bytes, int protection, int flags, int fd, off_t offset) noexcept {
  void* pages = next_mmap != nullptr
                    ? next_mmap(address, bytes, protection, flags, fd, offset)
                    : reinterpret_cast<void*>(syscall(SYS_mmap, address, bytes, protection, flags, fd, offset));
  if (pages != MAP_FAILED && counts_mappings())
    count_new_mapping(pages_at(pages, bytes), protection, flags, __builtin_return_address(0));
  return pages;
}

extern "C" [[gnu::alias("mmap")]] void* mmap64(void*, std::size_t, int, int, int, off64_t) noexcept;

/// Another thread may map the same pages as soon as they are gone, so they are counted first.
extern "C" int munmap(void* address, std::size_t bytes) noexcept {
  if (counts_mappings()) count_unmapped(pages_at(address, bytes));
  return next_munmap != nullptr ? next_munmap(address, bytes) : static_cast<int>(syscall(SYS_munmap, address, bytes));
}

// NOLINTNEXTLINE(cert-dcl50-cpp): the C library declares it so
extern "C" void* mremap(void* address, std::size_t bytes, std::size_t new_bytes, int flags, ...) noexcept {
  va_list more;
  va_start(more, flags);
  void* wanted = (flags & ~MREMAP_MAYMOVE) != 0 ? va_arg(more, void*) : nullptr;
  va_end(more);
  const std::optional<Mapped> old = counts_mappings() ? count_unmapped(pages_at(address, bytes)) : std::nullopt;
  void* pages = next_mremap != nullptr
                    ? next_mremap(address, bytes, new_bytes, flags, wanted)
                    : reinterpret_cast<void*>(syscall(SYS_mremap, address, bytes, new_bytes, flags, wanted));
  if (old) {
    const Mapped now = pages == MAP_FAILED ? pages_at(address, bytes) : pages_at(pages, new_bytes);
    count_unmapped(now);
    count_mapped({now.begin, now.end, old->holder});
  }
  return pages;
}

#pragma GCC visibility pop

}  // namespace memprobe::guard

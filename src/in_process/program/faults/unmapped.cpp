#include "in_process/program/faults/unmapped.h"

#include <sys/mman.h>
#include <sys/resource.h>

#include <cerrno>

#include "in_process/guard/address_table.h"
#include "in_process/program/python/stacks.h"
#include "in_process/program/runtime/next.h"
#include "in_process/program/runtime/process.h"
#include "in_process/program/runtime/sites.h"

namespace memprobe::guard {
namespace {

constexpr std::size_t kMostRanges = 1024;
constexpr std::size_t kMostClosedBytes = std::size_t{1} << 40U;
/// Under `ulimit -v`, they take one part in this many: not every call that runs short can be made again.
constexpr std::size_t kShareOfLimit = 64;

struct ClosedRange {
  std::atomic<std::uintptr_t> begin;
  std::atomic<std::uintptr_t> end;  ///< 0 for an unused entry
  const Site* site;
  std::uint32_t python_stack;

  [[nodiscard]] bool overlaps(AddressRange range) const { return range.begin < end && begin < range.end; }
};

/// They are written under the lock, and read without it.
constinit std::array<ClosedRange, kMostRanges> closed_ranges{};

struct RangeBooks {
  std::size_t ranges_added;
  std::size_t closed_bytes;
  /// The interpreter maps and unmaps these for its own objects and frames, at times for each call of a function.
  AddressTable<bool> interpreter_arenas;
};

constinit Guarded<RangeBooks> range_books;

/// A call that bypasses this library may have mapped something over the range, or a part of it. Asked to grow a range
/// in place, the kernel gives EFAULT unless that lies in one mapping; given a path, it does so if it cannot read that.
void unmap_if_still_ours(AddressRange range) {
  auto* pages = reinterpret_cast<char*>(range.begin);
  if (access(pages, F_OK) == 0 || errno != EFAULT) return;
  const std::size_t grown = range.size() + system_page_bytes();
  const bool grew = next().mremap(pages, range.size(), grown, 0) != MAP_FAILED;
  if (grew || errno != EFAULT) unmap_pages(pages, grew ? grown : range.size());
}

void give_up(RangeBooks& books, ClosedRange& closed) {
  const AddressRange range{closed.begin, closed.end.exchange(0)};
  if (range.end == 0) return;
  books.closed_bytes -= range.size();
  unmap_if_still_ours(range);
}

bool forget_interpreter_arena(AddressRange range) {
  bool was_one = false;
  range_books.with([&](RangeBooks& books) {
    was_one = books.interpreter_arenas.find(range.begin) != nullptr;
    if (was_one) books.interpreter_arenas.erase(range.begin);
  });
  return was_one;
}

}  // namespace

bool closes_unmapped_ranges() { return under_test && !in_allocator && !counts_bytes(); }

void note_mapping(AddressRange range, int flags, const LibraryInfo& caller) {
  if (caller.role != LibraryRole::interpreter || flags != (MAP_PRIVATE | MAP_ANONYMOUS) || range.begin == 0) return;
  const SavedErrno saved_errno;
  const RecursionGuard guard;
  range_books.with([&](RangeBooks& books) { books.interpreter_arenas.insert(range.begin, true); });
}

void keep_closed(AddressRange range) {
  const SavedErrno saved_errno;
  const RecursionGuard guard;
  rlimit limit{};
  if (range.begin >= range.end || forget_interpreter_arena(range) || getrlimit(RLIMIT_AS, &limit) != 0) return;
  const std::size_t most_bytes = std::min<std::size_t>(kMostClosedBytes, limit.rlim_cur / kShareOfLimit);
  // This comes first, as taking a stack may map memory, and so take the range.
  if (range.size() > most_bytes || !AddressSpace::fill_hole(range)) return;
  const Site& site = current_site(nullptr);
  const std::uint32_t python_stack = current_python_stack();
  const bool is_kept = range_books.with([&](RangeBooks& books) {
    ClosedRange& added = closed_ranges[books.ranges_added++ % kMostRanges];
    give_up(books, added);
    for (std::size_t oldest = books.ranges_added; books.closed_bytes + range.size() > most_bytes; ++oldest)
      give_up(books, closed_ranges[oldest % kMostRanges]);
    books.closed_bytes += range.size();
    added.site = &site;
    added.python_stack = python_stack;
    added.begin = range.begin;
    added.end = range.end;
  });
  if (!is_kept) unmap_if_still_ours(range);
}

bool give_back(AddressRange range) {
  const auto overlaps = [&](const ClosedRange& closed) { return closed.overlaps(range); };
  if (!closes_unmapped_ranges() || std::ranges::none_of(closed_ranges, overlaps)) return false;
  const SavedErrno saved_errno;
  const RecursionGuard guard;
  return range_books.with([&](RangeBooks& books) {
    for (ClosedRange& closed : closed_ranges) {
      if (overlaps(closed)) give_up(books, closed);
    }
  });
}

bool find_unmapped(std::uintptr_t address, BlockRecord& record) {
  const auto* closed = std::ranges::find_if(closed_ranges, [&](const ClosedRange& one) {
    return one.overlaps({address, address + 1});
  });
  if (closed == closed_ranges.end()) return false;
  record = {.serial = UINT64_MAX,
            .address = closed->begin,
            .size_bytes = closed->end - closed->begin,
            .freed = true,
            .unmapped = true,
            .freed_at = closed->site->stack,
            .python_freed_at = closed->python_stack};
  return true;
}

BoundedMutex& unmapped_mutex() { return range_books.mutex(); }

}  // namespace memprobe::guard

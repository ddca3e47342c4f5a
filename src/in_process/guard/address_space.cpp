#include "in_process/guard/address_space.h"

#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <bit>
#include <cassert>

#include "in_process/guard/platform.h"

namespace memprobe::guard {
namespace {

constexpr std::size_t kLargestSpaceBytes = std::size_t{1} << 44U;
constexpr std::size_t kSmallestSpaceBytes = std::size_t{64} << 20U;
constexpr std::size_t kLeastMarginBytes = std::size_t{1} << 20U;
constexpr std::size_t kMostCells = 65'536;
/// A wrong index is off by a multiple of some stride, so margins grow with the block.
constexpr std::size_t kMarginPerBlockByte = 16;

/// Null on failure.
void* map_closed(std::uintptr_t address, std::size_t bytes, int more_flags) {
  void* pages =
      mmap(bytes_at(address), bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | more_flags, -1, 0);
  if (pages == MAP_FAILED) return nullptr;
  advise(address_of(pages), bytes, MADV_HUGEPAGE);
  advise(address_of(pages), bytes, MADV_DONTDUMP);  // a core dump through a pipe would hold all of it
  return pages;
}

}  // namespace

bool AddressSpace::reserve(unsigned share) {
  assert(all_.size() == 0);
  if (owners_ == nullptr) owners_ = static_cast<std::atomic<Owner>*>(map_pages(kMostCells * sizeof(Owner)));
  rlimit limit{};
  if (owners_ == nullptr || getrlimit(RLIMIT_AS, &limit) != 0) return false;
  for (std::size_t bytes = std::bit_floor(std::min<std::size_t>(kLargestSpaceBytes, limit.rlim_cur / share));
       bytes >= kSmallestSpaceBytes; bytes /= 2) {
    const std::uintptr_t begin = address_of(map_closed(0, bytes, 0));
    if (begin == 0) continue;
    const std::size_t margin = std::max(bytes / (2 * kMostCells), kLeastMarginBytes);
    // The odd pages keep neighbours from lying a power of two apart.
    cell_bytes_ = 2 * margin + margin / kMarginPerBlockByte + 3 * system_page_bytes();
    cell_count_ = bytes / cell_bytes_;
    all_ = {begin, begin + bytes};
    return true;
  }
  return false;
}

std::size_t AddressSpace::margin_for(std::size_t block_bytes) const {
  const std::size_t least = std::max(size_bytes() / (2 * kMostCells), kLeastMarginBytes);
  return std::max(least, std::min(kMarginPerBlockByte * block_bytes, size_bytes() / 1024));
}

/// Single cells are taken from the bottom and longer runs from the top, so that the former do not break up the latter.
std::optional<AddressRange> AddressSpace::claim(std::size_t bytes, Owner owner) {
  const std::size_t count = (bytes + cell_bytes_ - 1) / cell_bytes_;
  while (lowest_free_ < cell_count_ && owners_[lowest_free_] != 0) ++lowest_free_;
  std::size_t first = count == 1 ? std::min(lowest_free_ + 1, cell_count_) : cell_count_;
  for (std::size_t found = 0; found < count; found = owners_[--first] == 0 ? found + 1 : 0) {
    if (first == lowest_free_) return std::nullopt;
  }
  set_owner(first, count, owner);
  return AddressRange{all_.begin + first * cell_bytes_, all_.begin + (first + count) * cell_bytes_};
}

void AddressSpace::give_back(AddressRange range) {
  const std::size_t first = (range.begin - all_.begin) / cell_bytes_;
  set_owner(first, range.size() / cell_bytes_, 0);
  lowest_free_ = std::min(lowest_free_, first);
}

void AddressSpace::set_owner(std::size_t first, std::size_t count, Owner owner) {
  for (std::size_t cell = first; cell < first + count; ++cell) {
    assert((owners_[cell] == 0) != (owner == 0));
    owners_[cell] = owner;
  }
}

AddressSpace::Owner AddressSpace::owner_at(std::uintptr_t address) const {
  return contains(address) ? owners_[(address - all_.begin) / cell_bytes_].load() : Owner{0};
}

bool AddressSpace::renew(AddressRange range) { return map_closed(range.begin, range.size(), MAP_FIXED) != nullptr; }

/// Without MAP_FIXED, the kernel takes the address only if the whole range is free.
bool AddressSpace::fill_hole(AddressRange range) {
  void* pages = map_closed(range.begin, range.size(), 0);
  if (address_of(pages) == range.begin) return true;
  if (pages != nullptr) unmap_pages(pages, range.size());
  return false;
}

}  // namespace memprobe::guard

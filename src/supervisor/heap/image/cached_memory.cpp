#include "supervisor/heap/image/cached_memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>

#include "common/base/files.h"

namespace memprobe::heap {

CachedMemory::CachedMemory(const MemoryImage& image, std::size_t most_bytes)
    : image_(image),
      pages_(std::bit_floor(most_bytes / kPageBytes)),
      tags_(pages_),
      bytes_(new std::byte[pages_ * kPageBytes]) {
  // Filling a large copy page by page would take as long as reading it. This is only a wish.
  const std::size_t skipped = -reinterpret_cast<std::uintptr_t>(bytes_.get()) % page_bytes();
  if (most_bytes > kUsualBytes) madvise(&bytes_[skipped], pages_ * kPageBytes - page_bytes(), MADV_HUGEPAGE);
}

std::uint64_t CachedMemory::read_anew(Address address) const {
  std::uint64_t word = 0;
  return image_.read(address, std::as_writable_bytes(std::span(&word, 1))) ? word : 0;
}

void CachedMemory::forget_all() { std::ranges::fill(tags_, 0); }

bool CachedMemory::load_pages(Address first, std::size_t count) {
  const bool was_read = image_.read(first, {&bytes_[slot_of(first) * kPageBytes], count * kPageBytes});
  for (Address page = first; count-- != 0; page += kPageBytes) tags_[slot_of(page)] = was_read ? tag_of(page) : 0;
  return was_read;
}

void CachedMemory::load_all(Extent extent) {
  const auto is_known = [&](Address one) { return tags_[slot_of(one)] == tag_of(one); };
  for (Address page = extent.begin - extent.begin % kPageBytes; page < extent.end();) {
    std::size_t count = 0;
    while (page + count * kPageBytes < extent.end() && slot_of(page) + count < pages_ &&
           !is_known(page + count * kPageBytes))
      ++count;
    if (count != 0) load_pages(page, count);
    page += std::max<std::size_t>(count, 1) * kPageBytes;
  }
}

/// Objects that were made together lie together, so a page beside a known one brings its neighbours.
bool CachedMemory::load(Address address) {
  constexpr std::size_t kGroupPages = 4;
  const auto is_known = [&](Address one) { return tags_[slot_of(one)] == tag_of(one); };
  if (is_known(address)) return true;
  if (tags_[slot_of(address)] == tag_of(address) + kUnreadable) return false;
  if ((is_known(address - kPageBytes) || is_known(address + kPageBytes)) &&
      load_pages(address - address % (kGroupPages * kPageBytes), kGroupPages))
    return true;
  if (load_pages(address - address % kPageBytes, 1)) return true;
  tags_[slot_of(address)] = tag_of(address) + kUnreadable;
  return false;
}

void CachedMemory::copy(Address address, std::span<std::byte> into) {
  while (!into.empty()) {
    const std::size_t within = address % kPageBytes;
    const std::span part = into.first(std::min(into.size(), kPageBytes - within));
    if (load(address)) {
      std::memcpy(part.data(), &bytes_[slot_of(address) * kPageBytes + within], part.size());
    } else {
      std::ranges::fill(part, std::byte{0});
    }
    address += part.size();
    into = into.subspan(part.size());
  }
}

std::string CachedMemory::text_at(Address address, std::size_t most_bytes) {
  std::string text;
  for (char next = 0; text.size() < most_bytes && (next = read<char>(address + text.size())) != 0;) text += next;
  return text;
}

bool CachedMemory::is_newly_mapped(Extent extent) {
  const std::span<const Region> known = image_.regions();
  return (extent_at(known, extent.begin) == nullptr || extent_at(known, extent.end() - 1) == nullptr) &&
         is_readable(extent);
}

bool CachedMemory::is_readable(Extent extent) {
  return extent.begin < extent.end() && load(extent.end() - 1) && load(extent.begin);
}

}  // namespace memprobe::heap

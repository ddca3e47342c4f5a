#include "target/guard/arena.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <bit>

namespace memprobe::guard {
namespace {

constexpr std::size_t kMiB = std::size_t{1} << 20U;
constexpr std::size_t kLargestArenaBytes = std::size_t{1} << 44U;
constexpr std::size_t kSmallestArenaBytes = 64 * kMiB;

/// Slots up to this size keep their pages while closed, which spares the next block a page fault.
constexpr std::size_t kKeptBytes = std::size_t{64} << 10U;

constexpr std::size_t kMaxUnmergedSlots = 2048;

}  // namespace

void Arena::Queue::push(Slot& slot) {
  slot.next = nullptr;
  (head == nullptr ? head : tail->next) = &slot;
  tail = &slot;
}

Slot* Arena::Queue::pop() {
  Slot* slot = head;
  if (slot != nullptr) head = slot->next;
  return slot;
}

bool Arena::reserve() {
  if (size_bytes_ != 0) return true;
  page_bytes_ = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  if (slots_ == nullptr) slots_ = static_cast<Slot*>(map_pages(kMaxSlots * sizeof(Slot)));
  rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_AS, &limit);
  std::size_t size_bytes = std::bit_floor(std::min<std::size_t>(kLargestArenaBytes, limit.rlim_cur / 2));
  for (; slots_ != nullptr && size_bytes >= kSmallestArenaBytes; size_bytes /= 2) {
    void* space = mmap(nullptr, size_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (space == MAP_FAILED) continue;
    madvise(space, size_bytes, MADV_HUGEPAGE);
    begin_ = address_of(space);
    size_bytes_ = size_bytes;
    return true;
  }
  return false;
}

Slot* Arena::carve(unsigned size_class) {
  const std::size_t count = slot_count_.load(std::memory_order_relaxed);
  const std::size_t capacity = page_bytes_ << size_class;
  // Margins grow with the block, since a wrong index is off by a multiple of some stride. The odd pages keep
  // neighbours from lying a power of two apart.
  const std::size_t least_margin = std::max(size_bytes_ >> 17U, kMiB);
  const std::size_t margin = std::max(least_margin, std::min(16 * capacity, size_bytes_ >> 10U)) + 3 * page_bytes_;
  const std::uintptr_t start = count == 0 ? begin_ : slots_[count - 1].end;
  if (count == kMaxSlots || capacity + 2 * margin > begin_ + size_bytes_ - start) return nullptr;
  Slot& slot = slots_[count];
  slot.begin = start;
  slot.base = start + margin;
  slot.end = slot.base + capacity + margin;
  slot.size_class = size_class;
  // With a flag of its own, the page's mapping is not merged with its margins and split off again for every block.
  if (size_class == 0 && count < kMaxUnmergedSlots) madvise(bytes_at(slot.base), capacity, MADV_DONTDUMP);
  slot_count_.store(count + 1, std::memory_order_release);
  return &slot;
}

bool Arena::is_large(unsigned size_class) const { return (page_bytes_ << size_class) > kKeptBytes; }

void Arena::release_pages(Slot& slot, std::uintptr_t from) {
  if (from < slot.slack.end) madvise(bytes_at(from), slot.slack.end - from, MADV_DONTNEED);
  slot.resident = false;
}

Slot* Arena::take_slot(unsigned size_class) {
  if (Slot* slot = resident_[size_class].pop()) return slot;
  // Resident pages of closed slots must not add to the peak, so they go as soon as other large ones are needed.
  for (unsigned other = 0; is_large(size_class) && other < resident_.size(); ++other) {
    while (Slot* slot = resident_[other].pop()) {
      release_pages(*slot, slot->slack.begin);
      available_[other].push(*slot);
    }
  }
  if (Slot* slot = available_[size_class].pop()) return slot;
  // Small blocks come by the thousand; the last slots are kept for the others.
  const bool rationed = size_class == 0 && slot_count_.load(std::memory_order_relaxed) >= kMaxSlots - kMaxSlots / 8;
  if (Slot* slot = rationed ? nullptr : carve(size_class)) return slot;
  for (unsigned larger = size_class; larger < available_.size(); ++larger) {
    if (Slot* slot = available_[larger].pop()) return slot;
    if (Slot* slot = quarantined_[larger].pop()) {
      ++reused_slots_;
      return slot;
    }
  }
  return nullptr;
}

Slot* Arena::place(const Allocation& allocation, Placement placement, unsigned char fill, unsigned char canary) {
  const std::size_t size = allocation.size_bytes;
  if (size > size_bytes_ || allocation.alignment_bytes > size_bytes_) return nullptr;
  const std::size_t open_bytes = align_up(size, page_bytes_);
  const std::size_t start_alignment = std::max(allocation.alignment_bytes, page_bytes_);
  const std::size_t pages = (open_bytes + start_alignment - page_bytes_) / page_bytes_;
  Slot* slot = take_slot(static_cast<unsigned>(std::countr_zero(std::bit_ceil(pages))));
  if (slot == nullptr) return nullptr;

  const std::uintptr_t first_page = align_up(slot->base, start_alignment);
  const bool fresh_pages = is_large(slot->size_class) && !slot->resident;
  if (slot->resident)
    release_pages(*slot, first_page == slot->slack.begin ? first_page + open_bytes : slot->slack.begin);
  if (mprotect(bytes_at(first_page), open_bytes, PROT_READ | PROT_WRITE) != 0) {
    release_pages(*slot, slot->slack.begin);
    available_[slot->size_class].push(*slot);
    return nullptr;
  }
  const std::uintptr_t address = placement == Placement::against_previous_page
                                     ? first_page
                                     : align_down(first_page + open_bytes - size, allocation.alignment_bytes);
  slot->slack = {first_page, address, address + size, first_page + open_bytes, canary};
  slot->slack.paint();

  if (fill != 0 || !fresh_pages) std::memset(bytes_at(address), fill, size);
  return slot;
}

void Arena::retire(Slot& slot, bool keep_resident) {
  mprotect(bytes_at(slot.slack.begin), slot.slack.end - slot.slack.begin, PROT_NONE);
  slot.resident = is_large(slot.size_class);
  if (slot.resident && !keep_resident) release_pages(slot, slot.slack.begin);
  quarantined_[slot.size_class].push(slot);
}

std::uint64_t Arena::end_quarantine() {
  close_opened_pages();
  for (std::size_t size_class = 0; size_class < quarantined_.size(); ++size_class) {
    while (Slot* slot = quarantined_[size_class].pop())
      (slot->resident ? resident_ : available_)[size_class].push(*slot);
  }
  const std::uint64_t reused = reused_slots_;
  reused_slots_ = 0;
  return reused;
}

Slot* Arena::slot_at(std::uintptr_t address) const {
  Slot* last = end();
  Slot* slot = std::partition_point(begin(), last, [&](const Slot& before) { return before.end <= address; });
  return slot != last && slot->begin <= address ? slot : nullptr;
}

bool Arena::open_page(std::uintptr_t address, bool writable) {
  const std::uintptr_t page = align_down(address, page_bytes_);
  if (!contains(address) || opened_count_ == opened_pages_.size()) return false;
  opened_pages_[opened_count_++] = page;
  return mprotect(bytes_at(page), page_bytes_, PROT_READ | (writable ? PROT_WRITE : 0)) == 0;
}

void Arena::close_opened_pages() {
  for (; opened_count_ > 0; --opened_count_) {
    const std::uintptr_t page = opened_pages_[opened_count_ - 1];
    const Slot* slot = slot_at(page);
    if (slot != nullptr && !slot->block.freed && page >= slot->slack.begin && page < slot->slack.end) continue;
    mprotect(bytes_at(page), page_bytes_, PROT_NONE);
    madvise(bytes_at(page), page_bytes_, MADV_DONTNEED);
  }
}

}  // namespace memprobe::guard

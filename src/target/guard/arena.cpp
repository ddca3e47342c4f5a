#include "target/guard/arena.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdlib>

namespace memprobe::guard {
namespace {

constexpr std::size_t kMiB = std::size_t{1} << 20U;
constexpr std::size_t kLargestArenaBytes = std::size_t{1} << 44U;
constexpr std::size_t kSmallestArenaBytes = 64 * kMiB;

/// Slots up to this size keep their pages while closed, which spares the next block a page fault.
constexpr std::size_t kKeptBytes = std::size_t{64} << 10U;

constexpr std::size_t kMaxUnmergedSlots = 2048;
constexpr std::size_t kHugePageBytes = 2 * kMiB;

// A rolling quarantine. Small and large slots wait apart, so that one large block does not push out all small ones.
constexpr std::size_t kRollingSmallSlots = 4096;
constexpr std::size_t kRollingLargeSlots = 512;
constexpr std::size_t kRollingSmallBytes = 16 * kMiB;  ///< only small slots keep their pages

/// Past this, the access is a runaway loop, and the process is not allowed to go on.
constexpr std::uint32_t kMaxSteppedPages = 16'384;

/// A quarter of the mappings that the kernel allows is left to the program.
std::size_t slots_within_map_limit() {
  std::array<char, 32> text{};
  const int file = open("/proc/sys/vm/max_map_count", O_RDONLY | O_CLOEXEC);
  const bool known = read(file, text.data(), text.size() - 1) > 0;
  close(file);
  return known ? std::min(std::strtoul(text.data(), nullptr, 10) / 8 * 3, Arena::kMaxSlots) : Arena::kMaxSlots;
}

}  // namespace

bool Arena::reserve(Quarantine quarantine) {
  if (size_bytes_ != 0) return true;
  quarantine_ = quarantine;
  const bool rolling = quarantine == Quarantine::rolling;
  if (rolling) max_slots_ = slots_within_map_limit();
  page_bytes_ = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  if (slots_ == nullptr) slots_ = static_cast<Slot*>(map_pages(kMaxSlots * sizeof(Slot)));
  rlimit limit{RLIM_INFINITY, RLIM_INFINITY};
  getrlimit(RLIMIT_AS, &limit);
  std::size_t size_bytes =
      std::bit_floor(std::min<std::size_t>(kLargestArenaBytes, limit.rlim_cur / (rolling ? 4 : 2)));
  for (; slots_ != nullptr && size_bytes >= kSmallestArenaBytes; size_bytes /= 2) {
    void* space = mmap(nullptr, size_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (space == MAP_FAILED) continue;
    madvise(space, size_bytes, MADV_HUGEPAGE);
    if (rolling) madvise(space, size_bytes, MADV_DONTDUMP);  // a core dump through a pipe would hold all of it
    begin_ = address_of(space);
    size_bytes_ = size_bytes;
    return true;
  }
  return false;
}

std::size_t Arena::capacity() const {
  const std::size_t slots = std::min(max_slots_, size_bytes_ / (2 * least_margin_bytes() + kHugePageBytes));
  return slots - std::min(slots / 4, kRollingSmallSlots + kRollingLargeSlots + ReadySlots::kMaxSlots);
}

std::size_t Arena::least_margin_bytes() const { return std::max(size_bytes_ >> 17U, kMiB); }

Slot* Arena::carve(unsigned size_class) {
  const std::size_t count = slot_count_.load(std::memory_order_relaxed);
  const std::size_t capacity = page_bytes_ << size_class;
  // Margins grow with the block, since a wrong index is off by a multiple of some stride. The odd pages keep
  // neighbours from lying a power of two apart.

  const std::size_t margin =
      std::max(least_margin_bytes(), std::min(16 * capacity, size_bytes_ >> 10U)) + 3 * page_bytes_;
  const std::uintptr_t start = count == 0 ? begin_ : slots_[count - 1].end;
  const std::uintptr_t base = capacity < kHugePageBytes ? start + margin : align_up(start + margin, kHugePageBytes);
  if (count == max_slots_ || base + capacity + margin > begin_ + size_bytes_) return nullptr;
  Slot& slot = slots_[count];
  slot.begin = start;
  slot.base = base;
  slot.end = slot.base + capacity + margin;
  slot.size_class = size_class;
  // With a flag of its own, the page's mapping is not merged with its margins and split off again for every block.
  if (quarantine_ == Quarantine::rolling) {
    if (!is_large(size_class)) madvise(bytes_at(slot.base), capacity, MADV_NOHUGEPAGE);
  } else if (size_class == 0 && count < kMaxUnmergedSlots) {
    madvise(bytes_at(slot.base), capacity, MADV_DONTDUMP);
  }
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
  const bool rationed = size_class == 0 && slot_count_.load(std::memory_order_relaxed) >= max_slots_ - max_slots_ / 8;
  if (Slot* slot = rationed ? nullptr : carve(size_class)) return slot;
  for (unsigned larger = size_class; larger < available_.size(); ++larger) {
    if (Slot* slot = available_[larger].pop()) return slot;
    if (Slot* slot = quarantined_[larger].pop()) {
      ++reused_slots_;
      return slot;
    }
  }
  Slot* oldest = (is_large(size_class) ? rolling_large_ : rolling_small_).pop();
  if (oldest == nullptr) return nullptr;
  recycle(*oldest);
  return take_slot(size_class);
}

Slot* Arena::open_slot(std::size_t open_bytes, std::size_t start_alignment) {
  const std::size_t pages = (open_bytes + start_alignment - page_bytes_) / page_bytes_;
  Slot* slot = take_slot(static_cast<unsigned>(std::countr_zero(std::bit_ceil(pages))));
  if (slot == nullptr) return nullptr;
  if (slot->stepped_pages != 0) close_stepped_pages(*slot);
  const std::uintptr_t first_page = align_up(slot->base, start_alignment);
  slot->untouched = is_large(slot->size_class) && !slot->resident;
  if (slot->resident)
    release_pages(*slot, first_page == slot->slack.begin ? first_page + open_bytes : slot->slack.begin);
  if (mprotect(bytes_at(first_page), open_bytes, PROT_READ | PROT_WRITE) != 0) {
    release_pages(*slot, slot->slack.begin);
    available_[slot->size_class].push(*slot);
    return nullptr;
  }
  slot->slack = {.begin = first_page, .end = first_page + open_bytes};
  return slot;
}

Slot* Arena::place(const Allocation& allocation, Placement placement, unsigned char fill, unsigned char canary) {
  const std::size_t size = allocation.size_bytes;
  if (size > size_bytes_ || allocation.alignment_bytes > size_bytes_) return nullptr;
  const std::size_t open_bytes = align_up(size, page_bytes_);
  Slot* slot = open_bytes > kKeptBytes && allocation.alignment_bytes <= page_bytes_ ? ready_.take(open_bytes) : nullptr;
  if (slot == nullptr) slot = open_slot(open_bytes, std::max(allocation.alignment_bytes, page_bytes_));
  if (slot == nullptr) return nullptr;
  if (quarantine_ == Quarantine::rolling && is_large(slot->size_class)) {
    ready_.count_placed(open_bytes);
    drop_surplus_ready_slots();
  }

  Slack& slack = slot->slack;
  const std::uintptr_t address = placement == Placement::against_previous_page
                                     ? slack.begin
                                     : align_down(slack.end - size, allocation.alignment_bytes);
  slack = {slack.begin, address, address + size, slack.end, canary};
  slack.within(canary_reach()).paint();
  const bool fills = quarantine_ == Quarantine::until_run_ends || allocation.zeroed;
  if (fills && (fill != 0 || !slot->untouched)) std::memset(bytes_at(address), fill, size);
  return slot;
}

void Arena::retire(Slot& slot, bool keep_resident) {
  if (quarantine_ == Quarantine::rolling) return retire_rolling(slot);
  mprotect(bytes_at(slot.slack.begin), slot.slack.end - slot.slack.begin, PROT_NONE);
  slot.resident = is_large(slot.size_class);
  if (slot.resident && !keep_resident) release_pages(slot, slot.slack.begin);
  quarantined_[slot.size_class].push(slot);
}

void Arena::retire_rolling(Slot& slot) {
  const bool large = is_large(slot.size_class);
  if (large) {
    ready_.count_freed(slot.open_bytes());
    move_pages_to_ready_slot(slot);
    release_pages(slot, slot.slack.begin);  // if they did not move
  }
  mprotect(bytes_at(slot.slack.begin), slot.open_bytes(), PROT_NONE);
  SlotQueue& queue = large ? rolling_large_ : rolling_small_;
  queue.push(slot);
  const std::size_t most_slots = std::min(large ? kRollingLargeSlots : kRollingSmallSlots, capacity() / 3);
  while (queue.size() > most_slots || (!large && queue.open_bytes() > kRollingSmallBytes)) recycle(*queue.pop());
}

/// The old addresses then have no pages, so they are quick to close, and can stay closed for long at no cost.
void Arena::move_pages_to_ready_slot(const Slot& freed) {
  constexpr int kKeepOldMapping = 4;  // MREMAP_DONTUNMAP, which came with Linux 5.7
  const std::size_t bytes = freed.open_bytes();
  Slot* next = bytes > kKeptBytes ? take_slot(freed.size_class) : nullptr;
  if (next == nullptr) return;
  if (next->stepped_pages != 0) close_stepped_pages(*next);
  if (mremap(bytes_at(freed.slack.begin), bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED | kKeepOldMapping,
             bytes_at(next->base)) == MAP_FAILED)
    return recycle(*next);
  next->slack = {.begin = next->base, .end = next->base + bytes};
  next->untouched = false;
  ready_.add(*next);
  drop_surplus_ready_slots();
}

void Arena::drop_surplus_ready_slots() {
  while (Slot* slot = ready_.take_surplus()) {
    release_pages(*slot, slot->slack.begin);
    mprotect(bytes_at(slot->slack.begin), slot->open_bytes(), PROT_NONE);
    recycle(*slot);
  }
}

void Arena::recycle(Slot& slot) { (slot.resident ? resident_ : available_)[slot.size_class].push(slot); }

void Arena::close_stepped_pages(Slot& slot) {
  mprotect(bytes_at(slot.begin), slot.end - slot.begin, PROT_NONE);
  madvise(bytes_at(slot.begin), slot.end - slot.begin, MADV_DONTNEED);
  slot.stepped_pages = 0;
  slot.resident = false;
}

std::uint64_t Arena::end_quarantine() {
  close_opened_pages();
  for (auto& queue : quarantined_) {
    while (Slot* slot = queue.pop()) recycle(*slot);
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
  if (!contains(address)) return false;
  if (quarantine_ == Quarantine::rolling) {
    Slot* slot = slot_at(address);
    if (slot == nullptr || ++slot->stepped_pages > kMaxSteppedPages) return false;
    if (slot->block.freed && page - slot->slack.begin < slot->open_bytes())
      return mprotect(bytes_at(slot->slack.begin), slot->open_bytes(), PROT_READ | (writable ? PROT_WRITE : 0)) == 0;
  } else {
    if (opened_count_ == opened_pages_.size()) return false;
    opened_pages_[opened_count_++] = page;
  }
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

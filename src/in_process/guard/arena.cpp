#include "in_process/guard/arena.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstdlib>
#include <limits>
#include <tuple>

namespace memprobe::guard {
namespace {

static_assert(Arena::kMaxSlots < std::numeric_limits<AddressSpace::Owner>::max());

constexpr std::size_t kKeptBytes = std::size_t{64} << 10U;
constexpr std::size_t kHugePageBytes = std::size_t{2} << 20U;
/// Each failure can cost a slot.
constexpr unsigned kMostFailedMoves = 64;

/// A quarter of the mappings that the kernel allows is left to the program.
std::size_t slots_within_map_limit() {
  std::array<char, 32> text{};
  const bool known = read_small_file("/proc/sys/vm/max_map_count", text);
  return known ? std::min(std::strtoul(text.data(), nullptr, 10) / 8 * 3, Arena::kMaxSlots) : Arena::kMaxSlots;
}

[[nodiscard]] bool protect(AddressRange range, int protection) {
  return range.begin >= range.end || mprotect(bytes_at(range.begin), range.size(), protection) == 0;
}

[[nodiscard]] bool unlock(AddressRange range) { return munlock(bytes_at(range.begin), range.size()) == 0; }

}  // namespace

unsigned PageRequest::size_class() const {
  const std::size_t pages = (bytes + alignment_bytes) / system_page_bytes() - 1;
  return static_cast<unsigned>(std::countr_zero(std::bit_ceil(pages)));
}

bool Arena::is_large(unsigned size_class) { return (system_page_bytes() << size_class) > kKeptBytes; }

bool Arena::reserve(unsigned share) {
  if (size_bytes() != 0) return true;
  max_slots_ = slots_within_map_limit();
  if (slots_ == nullptr) slots_ = static_cast<Slot*>(map_pages(kMaxSlots * sizeof(Slot)));
  return slots_ != nullptr && space_.reserve(share);
}

std::size_t Arena::capacity() const {
  const std::size_t slots = std::min(max_slots_, size_bytes() / (2 * space_.margin_for(0) + kHugePageBytes));
  return slots - std::min<std::size_t>(slots, lost_count_);
}

Slot* Arena::take(unsigned size_class, bool own_mapping) {
  while (Slot* slot = available_[size_class].pop()) {
    if (slot->stepped.count == 0) return slot;
    dissolve(*slot);
  }
  // The largest go first, as they make the most room.
  for (std::size_t other = kSizeClasses;;) {
    if (Slot* slot = carve(size_class, own_mapping)) return slot;
    while (other > 0 && available_[other - 1].size() == 0) --other;
    if (other == 0) return nullptr;
    dissolve(*available_[other - 1].pop());
  }
}

Slot* Arena::carve(unsigned size_class, bool own_mapping) {
  Slot* unused = unused_.pop();
  if (unused == nullptr && record_count_ == max_slots_) return nullptr;
  Slot& slot = unused != nullptr ? *unused : slots_[record_count_++];
  const std::size_t room_bytes = system_page_bytes() << size_class;
  const std::size_t alignment = room_bytes < kHugePageBytes ? system_page_bytes() : kHugePageBytes;
  const std::size_t margin = space_.margin_for(room_bytes);
  const auto extent = space_.claim(2 * margin + room_bytes + alignment - system_page_bytes(),
                                   static_cast<AddressSpace::Owner>(&slot - slots_ + 1));
  if (!extent) {
    unused_.push(slot);
    return nullptr;
  }
  slot.change(SlotState::unused, SlotState::available);
  slot.size_class = size_class;
  slot.extent = *extent;
  slot.room.begin = align_up(extent->begin + margin, alignment);
  slot.room.end = slot.room.begin + room_bytes;
  // With a flag of its own, the mapping is not merged with its margins and split off again for every block.
  if (own_mapping) advise(slot.room.begin, room_bytes, MADV_NOHUGEPAGE);
  return &slot;
}

void Arena::dissolve(Slot& slot) {
  assert(slot.state == SlotState::available);
  if (slot.stepped.open) close_stepped_pages();
  if (!AddressSpace::renew(slot.extent)) return lose(slot);
  space_.give_back(slot.extent);
  slot = {};
  unused_.push(slot);
}

void Arena::lose(Slot& slot) {
  slot.state = SlotState::lost;
  ++lost_count_;
}

bool Arena::open(Slot& slot, PageRequest request) {
  assert(slot.state == SlotState::available || slot.state == SlotState::ready);
  const std::uintptr_t first = align_up(slot.room.begin, request.alignment_bytes);
  const AddressRange pages{first, first + request.bytes};
  assert(pages.end <= slot.room.end);
  // A ready slot is open already, unless the program had protected the block that its pages come from.
  if (!protect(pages, PROT_READ | PROT_WRITE)) {
    // The call may have got half way.
    const bool is_clean = !slot.holds_data || !is_large(slot.size_class);
    slot.state = SlotState::available;
    (is_clean && protect(pages, PROT_NONE)) ? recycle(slot) : drop_pages_and_recycle(slot);
    return false;
  }
  if (is_large(slot.size_class) && slot.holds_data && pages.end < slot.slack.end)
    advise(pages.end, slot.slack.end - pages.end, MADV_DONTNEED);
  slot.state = SlotState::live;
  slot.slack = {.begin = pages.begin, .end = pages.end};
  slot.opened_clean = !slot.holds_data;
  slot.holds_data = true;
  return true;
}

bool Arena::close(Slot& slot) {
  if (unlocks_.load(std::memory_order_relaxed) && !unlock(slot.pages())) return close_and_drop_pages(slot);
  if (!protect(slot.pages(), PROT_NONE)) return close_and_drop_pages(slot);
  slot.change(SlotState::live, SlotState::quarantined);
  return true;
}

bool Arena::close_and_drop_pages(Slot& slot) {
  assert(slot.is_open());
  slot.state = SlotState::quarantined;
  return drop_pages(slot);
}

/// MADV_DONTNEED alone would not do, as locked pages keep their contents. It only keeps a lost slot from taking memory.
bool Arena::drop_pages(Slot& slot) {
  advise(slot.slack.begin, slot.pages().size(), MADV_DONTNEED);
  slot.holds_data = !AddressSpace::renew(slot.room);
  if (slot.holds_data) lose(slot);
  return !slot.holds_data;
}

Slot* Arena::move_pages(const Slot& from) {
  constexpr int kKeepOldMapping = 4;  // MREMAP_DONTUNMAP, which came with Linux 5.7
  assert(from.state == SlotState::live);
  // A lock would move with the pages.
  Slot* to = failed_moves_ < kMostFailedMoves && unlock(from.pages()) ? take(from.size_class, false) : nullptr;
  if (to == nullptr) return nullptr;
  const AddressRange target{to->room.begin, to->room.begin + from.pages().size()};
  if (mremap(bytes_at(from.slack.begin), target.size(), target.size(), MREMAP_MAYMOVE | MREMAP_FIXED | kKeepOldMapping,
             bytes_at(target.begin)) == MAP_FAILED) {
    failed_moves_ = errno == EINVAL ? kMostFailedMoves : failed_moves_ + 1;
    // Some kernels unmap the target before they refuse. If it is mapped, another thread may have been quicker than us.
    AddressSpace::fill_hole(target) ? recycle(*to) : lose(*to);
    return nullptr;
  }
  to->change(SlotState::available, SlotState::ready);
  to->slack = {.begin = target.begin, .end = target.end};
  to->holds_data = true;
  return to;
}

void Arena::recycle(Slot& slot) {
  assert(slot.state == SlotState::quarantined || slot.state == SlotState::available);
  slot.state = SlotState::available;
  available_[slot.size_class].push(slot);
}

void Arena::drop_pages_and_recycle(Slot& slot) {
  if (drop_pages(slot)) recycle(slot);
}

bool Arena::open_stepped_page(Slot& slot, std::uintptr_t address, bool writable) {
  const std::uintptr_t page = align_down(address, system_page_bytes());
  if (slot.is_open() && slot.pages().holds(page)) return true;  // it got a new block since the fault
  const AddressRange pages = slot.pages().holds(page) ? slot.pages() : AddressRange{page, page + system_page_bytes()};
  SteppedPages& stepped = slot.stepped;
  if (!stepped.open) {
    if (stepped_count_ == stepped_.size()) close_stepped_pages();
    stepped_[stepped_count_++] = &slot;
    stepped.open = true;
  }
  if (!stepped.range.holds(page) && stepped.count++ == 0) stepped.range = pages;
  stepped.range = {std::min(stepped.range.begin, pages.begin), std::max(stepped.range.end, pages.end)};
  return protect(pages, PROT_READ | (writable ? PROT_WRITE : 0));
}

/// They keep their contents, so a faulty program reads back what it wrote, as it would without the guard heap.
void Arena::close_stepped_pages() {
  for (; stepped_count_ > 0; --stepped_count_) {
    Slot& slot = *stepped_[stepped_count_ - 1];
    slot.stepped.open = false;
    if (slot.state == SlotState::lost) continue;
    const AddressRange all = slot.stepped.range;
    const AddressRange spared = slot.is_open() ? slot.pages() : AddressRange{all.end, all.end};
    // What cannot be closed has been reported already, and goes when the slot is dissolved.
    std::ignore = protect({all.begin, std::min(all.end, spared.begin)}, PROT_NONE);
    std::ignore = protect({std::max(all.begin, spared.end), all.end}, PROT_NONE);
  }
}

bool Arena::contains(std::uintptr_t address) const {
  if (!space_.contains(address)) return false;
  const AddressSpace::Owner owner = lost_count_.load(std::memory_order_relaxed) == 0 ? 0 : space_.owner_at(address);
  return owner == 0 || slots_[owner - 1].state != SlotState::lost;
}

Slot* Arena::slot_at(std::uintptr_t address) const {
  const AddressSpace::Owner owner = space_.owner_at(address);
  return owner == 0 || slots_[owner - 1].state == SlotState::lost ? nullptr : &slots_[owner - 1];
}

}  // namespace memprobe::guard

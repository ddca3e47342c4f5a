#include "in_process/guard/rolling_quarantine.h"

#include <algorithm>

namespace memprobe::guard {
namespace {

constexpr std::size_t kMostSmallSlots = 4096;
constexpr std::size_t kMostLargeSlots = 512;
constexpr std::size_t kMostSmallBytes = std::size_t{16} << 20U;  ///< only small slots keep their pages
constexpr std::uint32_t kMostStepsOfSlot = 16'384;

}  // namespace

std::size_t RollingQuarantine::capacity() const {
  const std::size_t slots = arena_.capacity();
  return slots - std::min(slots / 4, kMostSmallSlots + kMostLargeSlots + ReadySlots::kMaxSlots);
}

Slot* RollingQuarantine::open_slot(PageRequest request) {
  const unsigned size_class = request.size_class();
  const bool large = Arena::is_large(size_class);
  Slot* slot = large && request.alignment_bytes == system_page_bytes() ? ready_.take(request.bytes) : nullptr;
  if (slot == nullptr) slot = take(size_class);
  if (slot == nullptr || !arena_.open(*slot, request)) return nullptr;
  if (Arena::is_large(slot->size_class)) {
    ready_.count_placed(request.bytes);
    drop_surplus_ready_slots();
  }
  return slot;
}

Slot* RollingQuarantine::take(unsigned size_class) {
  const bool large = Arena::is_large(size_class);
  for (;;) {
    if (Slot* slot = arena_.take(size_class, !large)) return slot;
    Slot* oldest = (large ? large_ : small_).pop();
    if (oldest == nullptr) oldest = (large ? small_ : large_).pop();
    Slot* ready = oldest == nullptr ? ready_.take_oldest() : nullptr;
    if (oldest == nullptr && ready == nullptr) return nullptr;
    oldest != nullptr ? arena_.recycle(*oldest) : drop_ready(*ready);
  }
}

/// A large block's pages move to another slot. Its addresses can then stay closed for long, at no cost in memory.
void RollingQuarantine::retire(Slot& slot) {
  const bool large = Arena::is_large(slot.size_class);
  if (large) {
    ready_.count_freed(slot.pages().size());
    if (Slot* ready = slot.pages().size() != 0 ? arena_.move_pages(slot) : nullptr) ready_.add(*ready);
    drop_surplus_ready_slots();
  }
  if (!(large ? arena_.close_and_drop_pages(slot) : arena_.close(slot))) return;
  SlotQueue& queue = large ? large_ : small_;
  queue.push(slot);
  const std::size_t most_slots = std::min(large ? kMostLargeSlots : kMostSmallSlots, capacity() / 3);
  while (queue.size() > most_slots || (!large && queue.page_bytes() > kMostSmallBytes)) arena_.recycle(*queue.pop());
}

bool RollingQuarantine::allows_step(const Slot& slot) { return slot.stepped.count < kMostStepsOfSlot; }

void RollingQuarantine::drop_ready(Slot& slot) {
  if (arena_.close_and_drop_pages(slot)) arena_.recycle(slot);
}

void RollingQuarantine::drop_surplus_ready_slots() {
  while (Slot* slot = ready_.take_surplus()) drop_ready(*slot);
}

}  // namespace memprobe::guard

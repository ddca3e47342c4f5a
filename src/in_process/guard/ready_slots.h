#pragma once

#include <algorithm>
#include <array>

#include "in_process/guard/slot.h"

namespace memprobe::guard {

/// Slots that hold the pages of a large freed block, open and waiting for the next block of that size. Faulting new
/// pages in takes longer than most kernels spend on them, and a training loop asks for the same sizes again and again.
class ReadySlots {
 public:
  static constexpr std::size_t kMaxSlots = 512;

  void count_placed(std::size_t bytes) { peak_live_bytes_ = std::max(peak_live_bytes_, live_bytes_ += bytes); }
  void count_freed(std::size_t bytes) { live_bytes_ -= bytes; }

  /// `take_surplus` must have given null since the last call.
  void add(Slot& slot) {
    assert(slot.state == SlotState::ready && count_ < kMaxSlots);
    slots_[count_++] = &slot;
    ready_bytes_ += slot.pages().size();
  }

  /// The newest of that size, as its pages are the likeliest to be in a cache. Null when there is none.
  Slot* take(std::size_t bytes) {
    for (std::size_t index = count_; index-- > 0;) {
      if (slots_[index]->pages().size() == bytes) return take_at(index);
    }
    return nullptr;
  }

  Slot* take_oldest() { return count_ == 0 ? nullptr : take_at(0); }

  /// The oldest, if there are too many. Their pages may add a quarter to the program's own peak, and what it frees
  /// for good must reach the system too.
  Slot* take_surplus() {
    constexpr std::size_t kAlwaysAllowedBytes = std::size_t{32} << 20U;
    constexpr std::size_t kMostBytes = std::size_t{1} << 30U;
    const std::size_t allowed = peak_live_bytes_ + peak_live_bytes_ / 4 - live_bytes_ + kAlwaysAllowedBytes;
    return count_ == kMaxSlots || ready_bytes_ > std::min(allowed, kMostBytes) ? take_at(0) : nullptr;
  }

 private:
  Slot* take_at(std::size_t index) {
    Slot* slot = slots_[index];
    ready_bytes_ -= slot->pages().size();
    std::copy(slots_.begin() + index + 1, slots_.begin() + count_--, slots_.begin() + index);
    return slot;
  }

  std::array<Slot*, kMaxSlots> slots_{};  ///< the oldest first
  std::size_t count_ = 0;
  std::size_t ready_bytes_ = 0;
  std::size_t live_bytes_ = 0;
  std::size_t peak_live_bytes_ = 0;
};

}  // namespace memprobe::guard

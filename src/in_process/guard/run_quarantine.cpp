#include "in_process/guard/run_quarantine.h"

#include <algorithm>
#include <utility>

namespace memprobe::guard {
namespace {

/// Each mapping makes every later fork slower.
constexpr std::ptrdiff_t kMostOwnMappings = 2048;
constexpr std::size_t kMostStepsOfRun = 4096;

}  // namespace

Slot* RunQuarantine::open_slot(PageRequest request) {
  Slot* slot = take(request.size_class());
  return slot != nullptr && arena_.open(*slot, request) ? slot : nullptr;
}

Slot* RunQuarantine::take(unsigned size_class) {
  while (Slot* slot = resident_[size_class].pop()) {
    if (slot->stepped.count == 0) return slot;
    arena_.drop_pages_and_recycle(*slot);
  }
  // Resident pages of closed slots must not add to the peak, so they go as soon as other large ones are needed.
  for (std::size_t other = 0; Arena::is_large(size_class) && other < resident_.size(); ++other) {
    while (Slot* slot = resident_[other].pop()) arena_.drop_pages_and_recycle(*slot);
  }
  for (;;) {
    if (Slot* slot = arena_.take(size_class, size_class == 0 && arena_.end() - arena_.begin() < kMostOwnMappings))
      return slot;
    Slot* oldest = waiting_[size_class].pop();
    for (SlotQueue& queue : waiting_) oldest = oldest != nullptr ? oldest : queue.pop();
    if (oldest == nullptr) return nullptr;
    ++released_early_;
    Arena::is_large(oldest->size_class) ? arena_.drop_pages_and_recycle(*oldest) : arena_.recycle(*oldest);
  }
}

void RunQuarantine::retire(Slot& slot) {
  const bool is_argument = slot.block.name[0] != 0;
  const bool keeps_pages = is_argument || !Arena::is_large(slot.size_class);
  if (keeps_pages ? arena_.close(slot) : arena_.close_and_drop_pages(slot)) waiting_[slot.size_class].push(slot);
}

bool RunQuarantine::allows_step(const Slot& /*slot*/) { return steps_++ < kMostStepsOfRun; }

void RunQuarantine::release(Slot& slot) {
  if (!Arena::is_large(slot.size_class) || !slot.holds_data) return arena_.recycle(slot);
  slot.change(SlotState::quarantined, SlotState::available);
  resident_[slot.size_class].push(slot);
}

std::uint64_t RunQuarantine::end_run() {
  arena_.close_stepped_pages();
  steps_ = 0;
  for (SlotQueue& queue : waiting_) {
    while (Slot* slot = queue.pop()) release(*slot);
  }
  return std::exchange(released_early_, 0);
}

}  // namespace memprobe::guard

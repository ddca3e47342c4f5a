#pragma once

#include "in_process/guard/quarantine.h"

namespace memprobe::guard {

/// For one call of an operator: a freed slot stays closed until the run ends.
class RunQuarantine final : public Quarantine {
 public:
  constexpr explicit RunQuarantine(Arena& arena) : arena_(arena) {}

  Slot* open_slot(PageRequest request) override;
  void retire(Slot& slot) override;
  bool allows_step(const Slot& slot) override;

  /// Returns how many slots had to leave the quarantine early.
  std::uint64_t end_run();

 private:
  Slot* take(unsigned size_class);
  void release(Slot& slot);

  Arena& arena_;
  std::array<SlotQueue, Arena::kSizeClasses> waiting_{};
  /// Slots of large arguments, whose pages wait for the next run. That would otherwise have to fault them in again.
  std::array<SlotQueue, Arena::kSizeClasses> resident_{};
  std::uint64_t released_early_ = 0;
  std::size_t steps_ = 0;
};

}  // namespace memprobe::guard

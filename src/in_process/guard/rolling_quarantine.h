#pragma once

#include "in_process/guard/quarantine.h"
#include "in_process/guard/ready_slots.h"

namespace memprobe::guard {

/// For a whole program: a freed slot stays closed until enough later ones have been freed.
class RollingQuarantine final : public Quarantine {
 public:
  constexpr explicit RollingQuarantine(Arena& arena) : arena_(arena) {}

  Slot* open_slot(PageRequest request) override;
  void retire(Slot& slot) override;
  bool allows_step(const Slot& slot) override;

  /// How many blocks can be alive at once without taking slots from the quarantine.
  [[nodiscard]] std::size_t capacity() const;

 private:
  Slot* take(unsigned size_class);
  void drop_ready(Slot& slot);
  void drop_surplus_ready_slots();

  Arena& arena_;
  // They wait apart, so that one large block does not push out all small ones.
  SlotQueue small_;
  SlotQueue large_;
  ReadySlots ready_;
};

}  // namespace memprobe::guard

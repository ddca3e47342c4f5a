#pragma once

#include "in_process/guard/arena.h"

namespace memprobe::guard {

/// Decides when the arena's freed slots come back into use. The caller locks.
class Quarantine {
 public:
  /// A live slot with those pages open. Null when slots, addresses or mappings have run out.
  virtual Slot* open_slot(PageRequest request) = 0;
  /// Closes a live slot. It stays out of use for its quarantine, unless no other can be had.
  virtual void retire(Slot& slot) = 0;
  /// False once the faults on a slot look like a runaway loop, which is not allowed to go on.
  virtual bool allows_step(const Slot& slot) = 0;

 protected:
  ~Quarantine() = default;
};

}  // namespace memprobe::guard

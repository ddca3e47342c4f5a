#pragma once

// The moments at which a thread waits inside the library, so that the supervisor can look at the process. The
// supervisor decides whether it does, and mostly answers at once.

#include "in_process/program/counting/state.h"

namespace memprobe::guard {

/// A block that has been counted, and that its maker has not returned yet.
struct NewBlock {
  std::uintptr_t address = 0;
  std::uint64_t size = 0;
  BlockKind kind = BlockKind::block;
  Space space = kHostSpace;
  const void* caller = nullptr;  ///< of malloc
  bool may_wait = true;
  std::uint32_t site = kNoSite;
};

void send_and_pause(const NewBlock& block);

/// It sends what is due, and may pause.
inline void after_new_block(const NewBlock& block) {
  const ThreadCounts& own = this_thread;
  if (block.site != kNoSite || own.should_send || own.should_look_at_pages || own.refused_in ||
      levels.is_at_checkpoint.load(kRelaxed) || levels.wants_next_tensor.load(kRelaxed))
    send_and_pause(block);
}

/// The caller holds no lock, and is doing `OwnWork`.
void pause_for(PauseReason reason, const NewBlock& block = {});

/// For the last of Python's `atexit` callbacks, and for the end of the process.
void pause_at_exit();
void send_last_counts();

}  // namespace memprobe::guard

#pragma once

// The highest live bytes of any process lie in the memory that the job shares, so that they outlast a kill.

#include <cstdint>

namespace memprobe::guard {

/// For each new level of this process's live bytes. It needs no lock.
void note_live_bytes(std::int64_t bytes);

void note_peak_at_exit();

void forget_peak_after_fork();

}  // namespace memprobe::guard

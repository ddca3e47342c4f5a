#pragma once

namespace memprobe::guard {

/// Whether a process that has worked on tensors now only waits, as a server does between requests. Its timers allocate
/// a little, and days of that would make an earlier leak look as if it had levelled off. The caller holds
/// `history_mutex`.
bool is_waiting_for_work();

}  // namespace memprobe::guard

#pragma once

// Sends what has been written into `Counts::own.outbox`. The caller holds no lock, and is doing `OwnWork`.

#include "in_process/program/counting/state.h"

namespace memprobe::guard {

/// What cannot be sent is kept for the next time. Until then, the run is no pass.
void send_outbox();

/// Sends the question after that, and waits for its answer, which replaces it. Says whether one came.
bool ask_supervisor(Message& question);

/// Whether the supervisor has been told of this process.
bool has_sent_counts();

/// `inherited_sites` are those that the child begins with.
void forget_outbox_after_fork(pid_t parent, std::size_t inherited_sites);

}  // namespace memprobe::guard

#pragma once

// Tells a crash from a signal that the program recovers from. Its handler may return, jump away, throw, raise the
// signal again or end the process, so a crash is reported as provisional before the handler runs, and settled
// afterwards.

#include <ucontext.h>

#include <csignal>

#include "memprobe/fault.h"

namespace memprobe::guard {

/// How often this thread has called mmap or mprotect.
inline constinit thread_local std::uint64_t mapping_calls = 0;

/// Does what the kernel would with that action, and reports a crash unless the program recovers.
void handle_as_program_would(const FaultRecord& record, struct sigaction& action, siginfo_t* details,
                             ucontext_t& context);

/// Ends the process by that signal.
void die(int number);

/// For a thread that ends, or ends the process. If it does so from within the program's handler, that was a crash.
void settle_crash_at_exit();

void find_abort();
void forget_crash_after_fork();

}  // namespace memprobe::guard

#pragma once

// After a fault on a guard page the program goes on, so the page must open. It must also close again, or a second
// kernel's fault there would never be seen. On x86-64 it closes after that one instruction. A loop can fault millions
// of times, so past a budget, and on other CPUs, it closes at the next malloc or free.

#include <ucontext.h>

#include <csignal>

#include "in_process/program/runtime/process.h"

namespace memprobe::guard {

/// Reports the fault and lets the instruction run. False when the program must not go on.
bool step_over(FaultRecord& record, ucontext_t& context);

/// Says whether the signal is the trap after such an instruction.
bool end_step(const siginfo_t& details, ucontext_t& context);

void close_pages_left_open();

/// For malloc and free to call.
inline void close_pages_if_left_open() {
  if (program_heap.has_stepped_pages() && !in_allocator) close_pages_left_open();
}

}  // namespace memprobe::guard

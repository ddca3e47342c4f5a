#pragma once

// Sends faults to the supervisor. Each goes over a new connection, so a program may fork, and close what it likes.

#include "memprobe/program.h"

namespace memprobe::guard {

struct Occasion {
  unsigned signals = 0;  ///< how many signal handlers lie between the fault and its report
  Standing standing = Standing::certain;
  const char* operator_name = nullptr;
};

/// Adds the stacks, the test and the operator, and waits until the supervisor has read the process's memory map. Of a
/// fault that repeats on one line, fewer and fewer are sent.
void report_fault(FaultRecord& record, const Occasion& occasion = {});

/// Upholds or withdraws this thread's provisional crash.
void settle_crash(Standing standing);

/// The answer to `ProcessRequest::native_stack`.
void give_native_stack();

void reset_reports_after_fork();

}  // namespace memprobe::guard

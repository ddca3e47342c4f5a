#pragma once

// Sends faults to the supervisor. Each goes over a new connection, so a program may fork, and close what it likes.

#include "memprobe/fault.h"

namespace memprobe::guard {

/// Adds the stacks, the test and the operator, and waits until the supervisor has read the process's memory map. Of a
/// fault that repeats on one line, fewer and fewer are sent. `operator_name` may be null.
void report_fault(FaultRecord& record, bool from_signal, const char* operator_name = nullptr);

/// Takes back the crash that this process reported last.
void retract_crash();

/// The answer to `ProcessRequest::native_stack`.
void give_native_stack();

void reset_reports_after_fork();

}  // namespace memprobe::guard

#pragma once

#include "in_process/worker/context.h"
#include "memprobe/request.h"

namespace memprobe {

/// Runs the request's program and its plain form, and adds to the evidence where their results differ by more than
/// rounding.
void compare_with_plain(const Context& context, const OperatorRequest& request, OperatorEvidence& evidence);

/// The same against `request.on_cpu`, which runs on the CPU. Integers must be equal. If the call has thrown, it only
/// finds out whether the CPU takes it.
void compare_with_cpu(const Context& context, const OperatorRequest& request, OperatorEvidence& evidence);

}  // namespace memprobe

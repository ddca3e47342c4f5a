#pragma once

// Under `--peak`, a tensor's role is observed. LibTorch calls a few functions through its symbol table as it makes a
// parameter, sets a gradient or saves a tensor for the backward pass, and this stands in front of those. Only an
// optimizer's state must be asked of Python.

#include "memprobe/peak_record.h"

namespace memprobe::guard {

/// That of the tensor which this thread is making, where LibTorch has told it.
TensorShape take_tensor_shape();

/// For before a tensor is made or freed.
void settle_roles();

/// It waits for the GIL, for a limited time, so the caller holds no lock.
void ask_for_optimizer_state();

bool has_seen(Role role);
void forget_roles_after_fork();

}  // namespace memprobe::guard

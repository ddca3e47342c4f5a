#pragma once

// A tensor's role is observed. LibTorch calls a few functions through its symbol table as it makes a parameter, sets a
// gradient or saves a tensor for the backward pass, and this stands in front of those. Only an optimizer's state is
// found by the supervisor.

namespace memprobe::guard {

/// For before a tensor is made or freed.
void settle_roles();

}  // namespace memprobe::guard

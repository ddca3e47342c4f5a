#pragma once

// The library starts itself from the environment, as it is loaded.

#include <cstddef>

namespace memprobe::guard {

/// Puts this process under test, unless it is already. False when the guard heap cannot have its address space.
bool start_watching();

}  // namespace memprobe::guard

#pragma once

// The few variables that the library needs after its start. No hook may read the environment: `setenv` calls `realloc`
// while `environ` still points to the old array, and other threads may call it at any time. So this stands in front of
// the functions that change it, and keeps copies.

#include "memprobe/program.h"

namespace memprobe::guard {

/// For the library's constructor.
void copy_variables();

/// What a launcher called this process, or nothing.
void read_rank(FixedText<32>& rank);
/// What pytest has put into the environment.
void read_current_test(FixedText<1024>& test);
bool torch_caching_is_off();

}  // namespace memprobe::guard

// The worker's side of `--sanitizer valgrind`. Faults go to valgrind's log, which the supervisor reads.
#pragma once

#include <string>
#include <string_view>

#include "memprobe/guard.h"

namespace memprobe {

/// From here on valgrind reports only while an operator runs. Throws CannotCheck unless this process is under memcheck.
const HeapApi& start_valgrind_heap();

/// Whether valgrind reports a read of the address.
bool valgrind_catches_read(const void* address);

/// One byte for each of `bytes`, with the bits set that were never given a value.
std::string undefined_bits(std::string_view bytes);

}  // namespace memprobe

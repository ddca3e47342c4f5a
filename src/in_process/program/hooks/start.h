#pragma once

// The library starts itself from the environment, as it is loaded.

namespace memprobe::guard {

/// Puts this process under test, unless it is already. Returns what went wrong, or null.
const char* start_watching();

}  // namespace memprobe::guard

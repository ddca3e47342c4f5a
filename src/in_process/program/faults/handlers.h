#pragma once

// The library's handler for fatal signals stays installed, whatever the program asks for. It keeps the program's own
// handlers, and calls them for all but the faults on guard pages, which would not have happened without it.

namespace memprobe::guard {

/// False when the kernel refused one.
bool install_handlers();

}  // namespace memprobe::guard

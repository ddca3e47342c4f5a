#pragma once

// While the library guards blocks, the program's Python runs watch.py, for `--unset`, for `--record`, and to name the
// operator of a fault. While it counts, it never does.

#include <cstdint>
#include <span>

namespace memprobe::guard {

/// For when Python has started. It needs the GIL.
void start_watch_script();

/// The innermost operator that a thread has called through `torch.ops`. It asks from a thread of its own, and gives up
/// if that gets no GIL. One thread at a time may call it.
void ask_for_running_operator(std::uint64_t thread, std::span<char> into);

}  // namespace memprobe::guard

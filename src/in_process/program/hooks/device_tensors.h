#pragma once

#include <cstddef>

namespace memprobe::guard {

/// PyTorch tells of a tensor on a GPU under its allocator's lock, for which the GIL's holder may be waiting. So
/// any pause is left for this, once the tensor has been made.
void finish_device_tensor();

/// What this thread's next storage needs. A pinned block is larger.
inline constinit thread_local std::size_t next_storage_bytes = 0;

}  // namespace memprobe::guard

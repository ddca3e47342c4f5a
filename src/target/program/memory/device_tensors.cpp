// Under the guard heap, device memory is only counted.

#include "target/program/device/hooks.h"
#include "target/program/memory/counting.h"
#include "target/program/runtime/process.h"
#include "target/program/tensors.h"

namespace memprobe::guard {

void on_device_allocation(const void* /*caller*/) { prove_guard_once(); }

void on_cached_device_tensor(const void* block, std::int64_t bytes) {
  prove_guard_once();
  program->cached_device_tensors += bytes > 0 ? 1 : 0;
  if (counts_bytes()) count_device_tensor(block, bytes);
}

}  // namespace memprobe::guard

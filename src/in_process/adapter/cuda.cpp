// What the adapter does for CUDA tensors alone. It needs no CUDA header, so one build serves CPU and GPU installs.

#include <ATen/ops/empty.h>
#include <c10/core/Allocator.h>
#include <c10/util/ThreadLocalDebugInfo.h>

#include <memory>

#include "value.h"

namespace memprobe::adapter {
namespace {

// The caching allocator tells a profiler its totals with every block. They are int64_t up to LibTorch 2.0 and size_t
// after; with both forms and no `override`, whichever the base class declares is overridden.
// NOLINTBEGIN(modernize-use-override,clang-diagnostic-overloaded-virtual)
struct Totals final : c10::MemoryReportingInfoBase {
  void reportMemoryUsage(void* /*block*/, std::int64_t /*change*/, std::int64_t allocated, std::int64_t reserved,
                         c10::Device device) {
    if (device.is_cuda()) bytes = {allocated, reserved};
  }
  void reportMemoryUsage(void* block, std::int64_t change, std::size_t allocated, std::size_t reserved,
                         c10::Device device) {
    reportMemoryUsage(block, change, static_cast<std::int64_t>(allocated), static_cast<std::int64_t>(reserved), device);
  }
  [[nodiscard]] bool memoryProfilingEnabled() const { return true; }

  DeviceBytes bytes{};
};
// NOLINTEND(modernize-use-override,clang-diagnostic-overloaded-virtual)

}  // namespace

at::TensorOptions options_for(int device) {
  if (device < 0) return at::TensorOptions().pinned_memory(device == kPinnedHost);
  return at::TensorOptions().device(c10::Device(c10::DeviceType::CUDA, static_cast<c10::DeviceIndex>(device)));
}

/// Frees one small block while listening. No operator runs meanwhile, as it might take the listener for a real
/// profiler.
bool device_bytes(int device, DeviceBytes* bytes) {
  return shielded([&] {
    at::Tensor block = at::empty({1}, options_for(device));
    const auto totals = std::make_shared<Totals>();
    const c10::DebugInfoGuard listening(c10::DebugInfoKind::PROFILER_STATE, totals);
    block.reset();
    *bytes = totals->bytes;
    return true;
  });
}

}  // namespace memprobe::adapter

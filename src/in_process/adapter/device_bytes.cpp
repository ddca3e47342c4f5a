// Counts the bytes of a device's tensors. It needs no vendor's header, so one build serves every install.

#include <ATen/ops/empty.h>
#include <ATen/record_function.h>
#include <c10/core/Allocator.h>
#include <c10/util/ThreadLocalDebugInfo.h>
#include <torch/csrc/api/include/torch/version.h>

#if TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 209
#include <c10/core/CachingDeviceAllocator.h>
#endif

#include <map>
#include <memory>
#include <mutex>

#include "value.h"

namespace memprobe::adapter {
namespace {

// A caching allocator tells a profiler its totals with every block. They are int64_t up to LibTorch 2.0 and size_t
// after; with both forms and no `override`, whichever the base class declares is overridden.
// NOLINTBEGIN(modernize-use-override,clang-diagnostic-overloaded-virtual)
struct Totals final : c10::MemoryReportingInfoBase {
  void reportMemoryUsage(void* /*block*/, std::int64_t /*change*/, std::int64_t allocated, std::int64_t reserved,
                         c10::Device device) {
    if (!device.is_cpu()) bytes = {allocated, reserved};
  }
  void reportMemoryUsage(void* block, std::int64_t change, std::size_t allocated, std::size_t reserved,
                         c10::Device device) {
    reportMemoryUsage(block, change, static_cast<std::int64_t>(allocated), static_cast<std::int64_t>(reserved), device);
  }
  [[nodiscard]] bool memoryProfilingEnabled() const { return true; }

  DeviceBytes bytes{};
};
// NOLINTEND(modernize-use-override,clang-diagnostic-overloaded-virtual)

/// Frees one small block while listening. No operator runs meanwhile, as it might take the listener for a real
/// profiler.
DeviceBytes told_to_profiler(int device) {
  at::Tensor block = at::empty({1}, options_for(device));
  const auto totals = std::make_shared<Totals>();
  const c10::DebugInfoGuard listening(c10::DebugInfoKind::PROFILER_STATE, totals);
  block.reset();
  return totals->bytes;
}

DeviceBytes in_statistics([[maybe_unused]] c10::Device device) {
#if TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 209
  if (auto* allocator = dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(device.type()))) {
    const auto statistics = allocator->getDeviceStats(device.index());
    return {statistics.allocated_bytes[0].current, statistics.reserved_bytes[0].current};
  }
#endif
  return {};
}

/// The storages that operators have returned on a device, at any depth of the dispatcher.
class ReturnedStorages {
 public:
  static ReturnedStorages& watched() {
    static auto& all = *new ReturnedStorages();
    return all;
  }

  std::int64_t live_bytes() {
    const std::lock_guard lock(mutex_);
    forget_freed();
    std::int64_t bytes = 0;
    for (const auto& entry : known_) {
      if (const auto storage = entry.second.lock()) bytes += static_cast<std::int64_t>(storage->nbytes());
    }
    return bytes;
  }

 private:
  ReturnedStorages() {
    const auto returned = [](const at::RecordFunction& call, at::ObserverContext* /*context*/) {
      for (const c10::IValue& output : call.outputs()) watched().add(output);
    };
    at::addGlobalCallback(at::RecordFunctionCallback(nullptr, returned).needsOutputs(true));
  }

  void add(const c10::IValue& held) {
    if (held.isList()) {
      for (const c10::IValue& item : held.toListRef()) add(item);
    }
    if (!held.isTensor() || !held.toTensor().has_storage() || held.toTensor().is_cpu() || held.toTensor().is_meta())
      return;
    const c10::Storage& storage = held.toTensor().storage();
    const std::lock_guard lock(mutex_);
    // A weak reference keeps a little of the host's memory, which must not look like a leak there.
    if (++added_ > known_.size() / 16) forget_freed();
    known_.emplace(storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl());
  }

  void forget_freed() {
    added_ = 0;
    for (auto entry = known_.begin(); entry != known_.end();)
      entry = entry->second.expired() ? known_.erase(entry) : std::next(entry);
  }

  std::mutex mutex_;
  std::map<const c10::StorageImpl*, c10::weak_intrusive_ptr<c10::StorageImpl>> known_;
  std::size_t added_ = 0;
};

}  // namespace

bool device_bytes(int device, ByteSource source, DeviceBytes* bytes) {
  return shielded([&] {
    if (source == ByteSource::profiler) *bytes = told_to_profiler(device);
    if (source == ByteSource::statistics) *bytes = in_statistics(options_for(device).device());
    if (source == ByteSource::storages) bytes->allocated = bytes->reserved = ReturnedStorages::watched().live_bytes();
    return true;
  });
}

}  // namespace memprobe::adapter

// Reaches a device of any type through PyTorch's own interfaces. Its addresses are never read from the host.

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/record_function.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>

#include <array>
#include <cstring>
#include <mutex>
#include <set>
#include <string>

#include "value.h"

namespace memprobe::adapter {
namespace {

struct BackEnd {
  c10::Device device{c10::DeviceType::CUDA};
  bool is_chosen = false;
  bool has_streams = false;
  std::mutex mutex;
  std::set<std::string> fallbacks;
};

BackEnd& back_end() {
  static auto& state = *new BackEnd();
  return state;
}

void wait_for_stream() {
  const c10::impl::VirtualGuardImpl guard(back_end().device.type());
  guard.synchronizeStream(guard.getStream(back_end().device));
}

/// LibTorch's fallback starts by calling `_to_cpu`, so the operator around that call is one that has no kernel.
void watch_for_fallbacks() {
  static thread_local std::array<const char*, 64> running;
  static thread_local std::size_t depth;
  const auto enter = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
    if (depth - 1 < running.size() && std::strcmp(call.name(), "aten::_to_cpu") == 0) {
      const std::lock_guard lock(back_end().mutex);
      back_end().fallbacks.insert(running[depth - 1]);
    }
    if (depth < running.size()) running[depth] = call.name();
    ++depth;
    return nullptr;
  };
  const auto leave = [](const at::RecordFunction& /*call*/, at::ObserverContext* /*context*/) { --depth; };
  at::addGlobalCallback(at::RecordFunctionCallback(enter, leave).scopes({at::RecordScope::FUNCTION}));
}

}  // namespace

bool has_back_end() { return back_end().is_chosen; }

at::TensorOptions options_for(int device) {
  if (device < 0) return at::TensorOptions().pinned_memory(device == kPinnedHost);
  return at::TensorOptions().device(c10::Device(back_end().device.type(), static_cast<c10::DeviceIndex>(device)));
}

bool use_back_end(const char* device_name) {
  return shielded([&] {
    back_end().device = c10::Device(device_name);
    c10::impl::VirtualGuardImpl(back_end().device.type()).setDevice(back_end().device);
    // A back end need not have streams. Its work is then done when a copy to the host returns.
    back_end().has_streams = shielded([] { return wait_for_stream(), true; });
    watch_for_fallbacks();
    return back_end().is_chosen = true;
  });
}

bool synchronize() {
  return !back_end().has_streams || shielded([] { return wait_for_stream(), true; });
}

void copy_storage(const Transfer& transfer) {
  const auto type = static_cast<at::ScalarType>(transfer.dtype);
  const c10::IntArrayRef sizes(transfer.sizes, static_cast<std::size_t>(transfer.rank));
  const c10::Storage storage(
      c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(static_cast<c10::StorageImpl*>(transfer.device_storage)));
  const at::Tensor there = at::empty({0}, at::device(storage.device()).dtype(type));
  there.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
  there.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  const at::Tensor here = at::from_blob(transfer.host, sizes, at::dtype(type));
  const std::size_t shown_bytes = storage.nbytes();  // a guard band may lie beyond them
  const auto restore = c10::make_scope_exit([&] { storage.set_nbytes(shown_bytes); });
  storage.set_nbytes(std::max(shown_bytes, here.nbytes()));
  transfer.to_device ? there.copy_(here) : here.copy_(there);
  if (back_end().has_streams) wait_for_stream();
}

void take_fallbacks(void (*visit)(void*, const char*), void* context) {
  const std::lock_guard lock(back_end().mutex);
  for (const std::string& name : std::exchange(back_end().fallbacks, {})) visit(context, name.c_str());
}

}  // namespace memprobe::adapter

// Stands in front of the CUDA runtime's allocators, and of the function that a device's caching allocator calls for
// every block, whether or not a profiler listens.

#include "in_process/program/device/hooks.h"

#include <dlfcn.h>

#include <cstring>

#include "common/layouts/torch_layout.h"
#include "in_process/program/runtime/process.h"

namespace memprobe::guard {
namespace {

const char* library_path(const void* address) {
  Dl_info found{};
  return address != nullptr && dladdr(address, &found) != 0 ? found.dli_fname : nullptr;
}

void* symbol_of(const char* library, const char* name) {
  void* handle = library == nullptr || *library == 0 ? nullptr : dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  void* symbol = handle == nullptr ? nullptr : dlsym(handle, name);
  if (handle != nullptr) dlclose(handle);
  if (symbol == nullptr) dlerror();
  return symbol;
}

template <typename... Arguments>
int call_runtime(const char* name, const void* caller, Arguments... arguments) {
  constexpr int kNoDevice = 100;
  const auto function = reinterpret_cast<int (*)(Arguments...)>(runtime_function(name, caller));
  const RecursionGuard guard;  // what the driver takes for itself is not the program's
  return function == nullptr ? kNoDevice : function(arguments...);
}

template <typename... Arguments>
int allocate_on_device(const char* name, const void* caller, Arguments... arguments) {
  const int error = call_runtime(name, caller, arguments...);
  if (error != 0 || program == nullptr) return error;
  ++program->device_allocations;
  on_device_allocation(caller);
  return 0;
}

/// `c10::Device`, whose type is in the low byte, and its index in the next.
using TorchDevice = std::uint32_t;

bool is_watched_device(TorchDevice device) { return program != nullptr && (device & 0xffU) != 0; }

DeviceUse use_of(TorchDevice device, std::size_t reserved) {
  const bool is_hip = (device & 0xffU) == torch_layout::kHipDevice;
  return {static_cast<std::uint16_t>(is_hip ? (device & 0xff00U) | torch_layout::kCudaDevice : device),
          static_cast<std::int64_t>(reserved)};
}

template <typename... Arguments>
void call_libtorch(void (*&real)(Arguments...), const char* name, const void* caller, Arguments... arguments) {
  if (real == nullptr) real = reinterpret_cast<void (*)(Arguments...)>(symbol_of(library_path(caller), name));
  if (real == nullptr) real = reinterpret_cast<void (*)(Arguments...)>(dlsym(RTLD_NEXT, name));
  if (real != nullptr) real(arguments...);
}

using ReportUsage = void(void*, std::int64_t, std::size_t, std::size_t, TorchDevice);
using ReportRefusal = void(std::int64_t, std::size_t, std::size_t, TorchDevice);

void report_usage(ReportUsage*& real, const char* name, const void* caller, void* block, std::int64_t bytes,
                  std::size_t allocated, std::size_t reserved, TorchDevice device) {
  call_libtorch(real, name, caller, block, bytes, allocated, reserved, device);
  if (!is_watched_device(device) || block == nullptr) return;
  const DeviceUse use = use_of(device, reserved);
  const unsigned type = use.device & 0xffU;
  program->reporting_types |= std::uint64_t{1} << (type % 64U);
  on_cached_device_tensor(block, bytes, use);
}

void report_refusal(ReportRefusal*& real, const char* name, const void* caller, std::int64_t bytes,
                    std::size_t allocated, std::size_t reserved, TorchDevice device) {
  call_libtorch(real, name, caller, bytes, allocated, reserved, device);
  if (is_watched_device(device)) on_device_refusal(bytes, use_of(device, reserved));
}

}  // namespace

/// A process may hold several CUDA runtimes, and Python keeps most libraries out of the global scope. So the caller
/// gets the one that it links, unless the user has preloaded something in front of that.
void* runtime_function(const char* name, const void* caller) {
  void* next = dlsym(RTLD_NEXT, name);
  const char* owner = library_path(next);
  if (owner != nullptr && std::strstr(owner, "libcudart") == nullptr) return next;
  void* own = symbol_of(library_path(caller), name);
  return own != nullptr && library_path(own) != library_path(reinterpret_cast<void*>(library_path)) ? own : next;
}

#pragma GCC visibility push(default)

// NOLINTBEGIN(readability-identifier-naming,bugprone-reserved-identifier): these are other libraries' names
extern "C" int cudaMalloc(void** block, std::size_t size_bytes) {
  return allocate_on_device(__func__, __builtin_return_address(0), block, size_bytes);
}

extern "C" int cudaMallocAsync(void** block, std::size_t size_bytes, void* stream) {
  return allocate_on_device(__func__, __builtin_return_address(0), block, size_bytes, stream);
}

extern "C" int cudaHostAlloc(void** block, std::size_t size_bytes, unsigned flags) {
  const int error = call_runtime(__func__, __builtin_return_address(0), block, size_bytes, flags);
  if (error == 0 && size_bytes != 0) on_pinned_block(*block, size_bytes);
  return error;
}

extern "C" int cudaHostRegister(void* block, std::size_t size_bytes, unsigned flags) {
  const int error = call_runtime(__func__, __builtin_return_address(0), block, size_bytes, flags);
  if (error == 0) on_registered_block(block);
  return error;
}

extern "C" int cudaFreeHost(void* block) {
  on_unpinned_block(block);
  return call_runtime(__func__, __builtin_return_address(0), block);
}

/// `c10::reportMemoryUsageToProfiler`. Its totals are signed up to LibTorch 2.0.
extern "C" void _ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE(void* block, std::int64_t bytes,
                                                                      std::size_t allocated, std::size_t reserved,
                                                                      TorchDevice device) {
  static constinit ReportUsage* real = nullptr;
  report_usage(real, __func__, __builtin_return_address(0), block, bytes, allocated, reserved, device);
}

extern "C" void _ZN3c1027reportMemoryUsageToProfilerEPvlllNS_6DeviceE(void* block, std::int64_t bytes,
                                                                      std::size_t allocated, std::size_t reserved,
                                                                      TorchDevice device) {
  static constinit ReportUsage* real = nullptr;
  report_usage(real, __func__, __builtin_return_address(0), block, bytes, allocated, reserved, device);
}

/// `at::native::resize_bytes_cuda`, by which `resize_` and FSDP give a storage new data.
extern "C" void _ZN2at6native17resize_bytes_cudaEPN3c1011StorageImplEm(void* storage, std::size_t bytes) {
  using Resize = void(void*, std::size_t);
  static constinit Resize* real = nullptr;
  call_libtorch(real, __func__, __builtin_return_address(0), storage, bytes);
  on_resized_device_storage();
}

/// `c10::reportOutOfMemoryToProfiler`, in the same two forms.
extern "C" void _ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE(std::int64_t bytes, std::size_t allocated,
                                                                    std::size_t reserved, TorchDevice device) {
  static constinit ReportRefusal* real = nullptr;
  report_refusal(real, __func__, __builtin_return_address(0), bytes, allocated, reserved, device);
}

extern "C" void _ZN3c1027reportOutOfMemoryToProfilerElllNS_6DeviceE(std::int64_t bytes, std::size_t allocated,
                                                                    std::size_t reserved, TorchDevice device) {
  static constinit ReportRefusal* real = nullptr;
  report_refusal(real, __func__, __builtin_return_address(0), bytes, allocated, reserved, device);
}
// NOLINTEND(readability-identifier-naming,bugprone-reserved-identifier)

#pragma GCC visibility pop

}  // namespace memprobe::guard

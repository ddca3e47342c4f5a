// Stands in front of the CUDA runtime's allocators, and of the function that PyTorch's caching allocator calls for
// every block, whether or not a profiler listens.

#include "target/program/device/hooks.h"

#include <dlfcn.h>

#include <cstring>

#include "target/program/runtime/process.h"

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
int allocate_on_device(const char* name, const void* caller, Arguments... arguments) {
  constexpr int kNoDevice = 100;
  const auto allocate = reinterpret_cast<int (*)(Arguments...)>(runtime_function(name, caller));
  const int error = [&] {
    const RecursionGuard guard;  // what the driver takes for itself is not the program's
    return allocate == nullptr ? kNoDevice : allocate(arguments...);
  }();
  if (error != 0 || program == nullptr) return error;
  ++program->device_allocations;
  on_device_allocation(caller);
  return 0;
}

/// `c10::Device`, whose type is in the low byte.
using TorchDevice = std::uint32_t;

using ReportUsage = void(void*, std::int64_t, std::size_t, std::size_t, TorchDevice);

void report_usage(ReportUsage*& real, const char* name, const void* caller, void* block, std::int64_t bytes,
                  std::size_t allocated, std::size_t reserved, TorchDevice device) {
  constexpr TorchDevice kCuda = 1;
  if (real == nullptr) real = reinterpret_cast<ReportUsage*>(symbol_of(library_path(caller), name));
  if (real == nullptr) real = reinterpret_cast<ReportUsage*>(dlsym(RTLD_NEXT, name));
  if (real != nullptr) real(block, bytes, allocated, reserved, device);
  if (program == nullptr || (device & 0xffU) != kCuda || block == nullptr) return;
  on_cached_device_tensor(block, bytes);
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
// NOLINTEND(readability-identifier-naming,bugprone-reserved-identifier)

#pragma GCC visibility pop

}  // namespace memprobe::guard

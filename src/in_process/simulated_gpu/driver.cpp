// The CUDA driver, as PyTorch's allocator, its compiled kernels and Triton use it.

#include <dlfcn.h>
#include <execinfo.h>

#include <cstdio>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include "in_process/simulated_gpu/gpu.h"

namespace memprobe::gpu {
namespace {

constexpr std::size_t kMostUnknownFunctions = 1024;

std::array<std::atomic<const std::string*>, kMostUnknownFunctions> unknown_names;

template <std::size_t kNumber>
int unknown_function() {
  return not_simulated(unknown_names[kNumber].load()->c_str());
}

/// Libraries look up far more functions than they call. So each name gets a function that names it when it is called.
void* function_that_names(const char* name) {
  static constexpr auto kFunctions = []<std::size_t... kNumbers>(std::index_sequence<kNumbers...>) {
    return std::array<int (*)(), kMostUnknownFunctions>{unknown_function<kNumbers>...};
  }
  (std::make_index_sequence<kMostUnknownFunctions>());
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  std::size_t number = 0;
  while (number + 1 < kMostUnknownFunctions && unknown_names.at(number) != nullptr && *unknown_names.at(number) != name)
    ++number;
  if (unknown_names.at(number) == nullptr) unknown_names.at(number) = new std::string(name);
  return reinterpret_cast<void*>(kFunctions.at(number));
}

Status find_function(const char* name, void** function, int* found) {
  static void* const own = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  *function = dlsym(own, (name + std::string("_v2")).c_str());
  if (*function == nullptr) *function = dlsym(own, name);
  dlerror();
  if (*function == nullptr) *function = function_that_names(name);
  return found != nullptr ? answer(found, 0) : kSuccess;
}

/// The outermost function of NVIDIA's on the stack, or else the library that has a runtime linked into it.
std::string calling_function() {
  std::array<void*, 64> stack{};
  const auto depth = static_cast<std::size_t>(backtrace(stack.data(), stack.size()));
  std::string function;
  std::string library;
  for (std::size_t i = 0; i < depth; ++i) {
    Dl_info found{};
    if (dladdr(stack.at(i), &found) == 0 || found.dli_fname == nullptr) continue;
    const std::string_view file = found.dli_fname;
    if (file.ends_with("/libcuda.so.1")) continue;
    if (library.empty()) library = file.substr(file.rfind('/') + 1);
    if (found.dli_sname != nullptr && std::string_view(found.dli_sname).starts_with("cu")) function = found.dli_sname;
  }
  return function.empty() ? "the CUDA runtime that is linked into " + library : function;
}

Handle context_of(int gpu) { return reinterpret_cast<Handle>(std::uintptr_t{0x100} + static_cast<unsigned>(gpu)); }

/// The handle of a piece of an expandable segment is its size, and in its low bits its card.
constexpr std::uint64_t kGpuBits = 0xff;

}  // namespace

thread_local bool asks_without_device = false;

// NOLINTBEGIN(readability-identifier-naming,bugprone-reserved-identifier): these are NVIDIA's names
/// Only NVIDIA's own runtime asks for these tables, and it does not start without them.
STAND_IN int cuGetExportTable(const void** table) {
  static constexpr std::size_t kEmptyTable = sizeof(std::size_t);
  *table = &kEmptyTable;
  return asks_without_device ? kInvalidValue : not_simulated(calling_function().c_str(), kInvalidValue);
}

STAND_IN int cuGetProcAddress(const char* name, void** function) { return find_function(name, function, nullptr); }
STAND_IN int cuGetProcAddress_v2(const char* name, void** function, int /*version*/, std::uint64_t /*flags*/,
                                 int* found) {
  return find_function(name, function, found);
}
STAND_IN int cudaGetDriverEntryPoint(const char* name, void** function, std::uint64_t /*flags*/, int* found) {
  return find_function(name, function, found);
}
STAND_IN int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned /*version*/,
                                              std::uint64_t /*flags*/, int* found) {
  return find_function(name, function, found);
}

STAND_IN int cuInit() { return visible_gpus() == 0 ? kNoDevice : kSuccess; }
STAND_IN int cuDriverGetVersion(int* version) { return answer(version, kDriverVersion); }
STAND_IN int cuDeviceGetCount(int* count) { return answer(count, visible_gpus()); }
STAND_IN int cuDeviceGet(int* device, int gpu) { return gpu < visible_gpus() ? answer(device, gpu) : kInvalidDevice; }
STAND_IN int cuDeviceGetAttribute(int* value, int number) { return answer(value, attribute(number)); }
STAND_IN int cuDeviceTotalMem_v2(std::size_t* bytes) { return answer(bytes, options().card.memory_bytes); }
STAND_IN int cuDeviceGetName(char* name, int room) {
  return std::snprintf(name, static_cast<std::size_t>(room), "%s", options().card.name.data()) > 0 ? kSuccess
                                                                                                   : kInvalidValue;
}
STAND_IN int cuDeviceGetUuid_v2(std::array<int, 4>* uuid, int gpu) {
  return answer(uuid, std::array{gpu + 1, 0, 0, 0});
}
STAND_IN int cuGetErrorString(int /*status*/, const char** text) {
  return answer(text, "an error of the simulated GPU");
}
STAND_IN int cuGetErrorName(int /*status*/, const char** text) { return answer(text, "CUDA_ERROR_SIMULATED"); }

STAND_IN int cuCtxGetCurrent(Handle* context) { return answer(context, context_of(current_gpu())); }
STAND_IN int cuCtxGetDevice(int* gpu) { return answer(gpu, current_gpu()); }
STAND_IN int cuCtxGetLimit(std::size_t* limit) { return answer(limit, 1 << 20); }
STAND_IN int cuDevicePrimaryCtxRetain(Handle* context, int gpu) { return answer(context, context_of(gpu)); }
STAND_IN int cuDevicePrimaryCtxGetState(int /*gpu*/, unsigned* flags, int* is_active) {
  answer(flags, 0);
  return answer(is_active, 1);
}

STAND_IN int cuModuleLoad(Handle* module) { return answer(module, new_handle()); }
STAND_IN int cuModuleLoadData(Handle* module) { return answer(module, new_handle()); }
STAND_IN int cuModuleLoadDataEx(Handle* module) { return answer(module, new_handle()); }
STAND_IN int cuModuleGetFunction(Handle* function) { return answer(function, new_handle()); }
STAND_IN int cuFuncGetAttribute(int* value, int number) {
  constexpr int kThreads = 0;
  constexpr int kRegisters = 4;
  return answer(value, number == kThreads ? attribute(kMaxThreadsPerBlock) : (number == kRegisters ? 32 : 0));
}
STAND_IN int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks) { return answer(blocks, 1); }
STAND_IN int cuOccupancyMaxActiveClusters(int* clusters) { return answer(clusters, options().card.processors / 2); }

STAND_IN int cuPointerGetAttribute(void* value, int number, const void* address) {
  constexpr int kDevicePointer = 3;
  if (number != kDevicePointer) return not_simulated("cuPointerGetAttribute");
  if (attributes_of(address).type == kUnregisteredMemory) return kInvalidValue;
  return answer(static_cast<const void**>(value), address);
}

STAND_IN int cuMemGetAllocationGranularity(std::size_t* bytes) { return answer(bytes, kGranuleBytes); }
STAND_IN int cuMemAddressReserve(void** start, std::size_t bytes) {
  return (*start = take_addresses(bytes)) != nullptr ? kSuccess : kOutOfMemory;
}

STAND_IN int cuMemAddressFree(void* start) {
  give_addresses_back(start);
  return kSuccess;
}

STAND_IN int cuMemCreate(std::uint64_t* piece, std::size_t bytes) {
  if (!take_memory(current_gpu(), static_cast<std::int64_t>(bytes))) return kOutOfMemory;
  return answer(piece, bytes | static_cast<unsigned>(current_gpu()));
}

STAND_IN int cuMemRelease(std::uint64_t piece) {
  give_memory_back(static_cast<int>(piece & kGpuBits), static_cast<std::int64_t>(piece & ~kGpuBits));
  return kSuccess;
}

STAND_IN int cuMemUnmap(void* start, std::size_t bytes) {
  drop_pages(start, bytes);
  return kSuccess;
}

DOES_NOTHING(cuMemMap)
DOES_NOTHING(cuMemSetAccess)
DOES_NOTHING(cuCtxSetCurrent)
DOES_NOTHING(cuCtxSetLimit)
DOES_NOTHING(cuCtxSynchronize)
DOES_NOTHING(cuFuncSetAttribute)
DOES_NOTHING(cuFuncSetCacheConfig)
DOES_NOTHING(cuLaunchKernel)
DOES_NOTHING(cuLaunchKernelEx)
DOES_NOTHING(cuLaunchCooperativeKernel)
DOES_NOTHING(cuModuleUnload)
DOES_NOTHING(cuTensorMapEncodeTiled)
DOES_NOTHING(cuTensorMapEncodeIm2col)
// PyTorch, Triton and cuDNN look these up as they start, so they must exist.
NOT_SIMULATED(cuCtxPopCurrent, kNotSupported)
NOT_SIMULATED(cuCtxPushCurrent, kNotSupported)
NOT_SIMULATED(cuStreamGetCtx, kNotSupported)
NOT_SIMULATED(cuLinkCreate, kNotSupported)
NOT_SIMULATED(cuLinkAddData, kNotSupported)
NOT_SIMULATED(cuLinkDestroy, kNotSupported)
NOT_SIMULATED(cuLibraryLoadData, kNotSupported)
NOT_SIMULATED(cuLibraryLoadFromFile, kNotSupported)
NOT_SIMULATED(cuLibraryGetKernel, kNotSupported)
NOT_SIMULATED(cuLibraryUnload, kNotSupported)
NOT_SIMULATED(cuKernelSetAttribute, kNotSupported)
NOT_SIMULATED(cuKernelGetAttribute, kNotSupported)
NOT_SIMULATED(cuOccupancyMaxPotentialClusterSize, kNotSupported)
NOT_SIMULATED(cuLinkCreate_v2, kNotSupported)
NOT_SIMULATED(cuLinkAddData_v2, kNotSupported)
NOT_SIMULATED(cuLinkComplete, kNotSupported)
NOT_SIMULATED(cuPointerGetAttributes, kNotSupported)
// NOLINTEND(readability-identifier-naming,bugprone-reserved-identifier)

}  // namespace memprobe::gpu

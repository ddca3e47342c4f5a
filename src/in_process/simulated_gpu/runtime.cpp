// The CUDA runtime. A function that is not here is the real runtime's, which asks the driver for its private tables,
// and is named there.

#include <sys/mman.h>

#include <cstdio>
#include <utility>

#include "in_process/simulated_gpu/gpu.h"

namespace memprobe::gpu {
namespace {

thread_local Status last_error = kSuccess;

Status remembered(Status status) { return status == kSuccess ? status : last_error = status; }

Status properties_of(char* properties, const PropertiesLayout& layout, int gpu) {
  if (gpu < 0 || gpu >= visible_gpus()) return remembered(kInvalidDevice);
  describe_card(properties, layout, gpu);
  return kSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,bugprone-reserved-identifier): these are NVIDIA's names
STAND_IN int cudaGetDeviceCount(int* count) {
  return (*count = visible_gpus()) == 0 ? remembered(kNoDevice) : kSuccess;
}
STAND_IN int cudaDriverGetVersion(int* version) { return answer(version, runtime_version()); }
STAND_IN int cudaGetDevice(int* gpu) { return answer(gpu, current_gpu()); }
STAND_IN int cudaSetDevice(int gpu) {
  return gpu >= 0 && gpu < visible_gpus() ? answer(&current_gpu(), gpu) : remembered(kInvalidDevice);
}
STAND_IN const char* cudaGetErrorString(int status) {
  if (status == kInvalidDevice) return "invalid device ordinal (memprobe fit --gpus N simulates more devices)";
  return status == kOutOfMemory ? "out of memory" : "an error of the simulated GPU";
}
STAND_IN int cudaGetLastError() { return std::exchange(last_error, kSuccess); }
STAND_IN int cudaPeekAtLastError() { return last_error; }
STAND_IN int cudaDeviceGetAttribute(int* value, int number, int /*gpu*/) { return answer(value, attribute(number)); }
STAND_IN int cudaGetDeviceProperties(char* properties, int gpu) {
  return properties_of(properties, kPropertiesOfCuda13, gpu);
}
STAND_IN int cudaGetDeviceProperties_v2(char* properties, int gpu) {
  return properties_of(properties, kPropertiesOfCuda12, gpu);
}
STAND_IN int cudaDeviceCanAccessPeer(int* can, int /*gpu*/, int /*peer*/) { return answer(can, 1); }
STAND_IN int cudaDeviceGetPCIBusId(char* name, int room, int gpu) {
  return std::snprintf(name, static_cast<std::size_t>(room), "0000:%02x:00.0", gpu + 1) > 0 ? kSuccess : kInvalidValue;
}

STAND_IN int cudaMalloc(void** block, std::size_t bytes) { return remembered(allocate(block, bytes)); }
STAND_IN int cudaFree(void* block) { return remembered(release(block)); }
STAND_IN int cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  if (free != nullptr) answer(free, free_memory(current_gpu()));
  return total != nullptr ? answer(total, options().card.memory_bytes) : kSuccess;
}

/// The driver maps it as shared memory.
STAND_IN int cudaHostAlloc(void** block, std::size_t bytes, unsigned /*flags*/) {
  if (bytes == 0) return answer(block, nullptr);
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return remembered(kOutOfMemory);
  note_pinned(pages, bytes);
  return answer(block, pages);
}

STAND_IN int cudaFreeHost(void* block) {
  return block == nullptr || munmap(block, forget_pinned(block)) == 0 ? kSuccess : remembered(kInvalidValue);
}

STAND_IN int cudaHostRegister(void* block, std::size_t bytes, unsigned /*flags*/) {
  note_pinned(block, bytes);
  return kSuccess;
}

STAND_IN int cudaHostUnregister(void* block) {
  return forget_pinned(block) != 0 ? kSuccess : remembered(kInvalidValue);
}
STAND_IN int cudaPointerGetAttributes(PointerAttributes* into, const void* address) {
  return answer(into, attributes_of(address));
}
STAND_IN int cudaMemcpy(void* to, const void* from, std::size_t bytes) { return copy(to, from, bytes); }
STAND_IN int cudaMemcpyAsync(void* to, const void* from, std::size_t bytes) { return copy(to, from, bytes); }
STAND_IN int cudaMemcpyPeerAsync(void* to, int /*gpu*/, const void* from, int /*peer*/, std::size_t bytes) {
  return copy(to, from, bytes);
}
STAND_IN int cudaMemcpy2DAsync(char* to, std::size_t to_pitch, const char* from, std::size_t from_pitch,
                               std::size_t width, std::size_t height) {
  return copy(to, from, width, {height, to_pitch, from_pitch});
}
STAND_IN int cudaMemset(void* to, int value, std::size_t bytes) { return fill(to, value, bytes); }
STAND_IN int cudaMemsetAsync(void* to, int value, std::size_t bytes) { return fill(to, value, bytes); }

STAND_IN int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  if (least != nullptr) *least = 0;
  return greatest != nullptr ? answer(greatest, -5) : kSuccess;
}
STAND_IN int cudaStreamCreate(Handle* stream) { return answer(stream, new_handle()); }
STAND_IN int cudaStreamCreateWithFlags(Handle* stream) { return answer(stream, new_handle()); }
STAND_IN int cudaStreamCreateWithPriority(Handle* stream) { return answer(stream, new_handle()); }
STAND_IN int cudaStreamGetPriority(Handle /*stream*/, int* priority) { return answer(priority, 0); }
STAND_IN int cudaStreamIsCapturing(Handle /*stream*/, int* status) { return answer(status, 0); }
STAND_IN int cudaStreamGetCaptureInfo(Handle /*stream*/, int* status) { return answer(status, 0); }
STAND_IN int cudaStreamGetCaptureInfo_v2(Handle /*stream*/, int* status) { return answer(status, 0); }
STAND_IN int cudaStreamGetCaptureInfo_v3(Handle /*stream*/, int* status) { return answer(status, 0); }
STAND_IN int cudaEventCreate(Handle* event) { return answer(event, new_handle()); }
STAND_IN int cudaEventCreateWithFlags(Handle* event) { return answer(event, new_handle()); }
/// All kernels take equally long, so a tuner keeps its first choice.
STAND_IN int cudaEventElapsedTime(float* milliseconds) { return answer(milliseconds, 1); }
STAND_IN int cudaEventElapsedTime_v2(float* milliseconds) { return answer(milliseconds, 1); }

STAND_IN int cudaLaunchHostFunc(Handle /*stream*/, void (*function)(void*), void* data) {
  function(data);
  return kSuccess;
}

STAND_IN int cudaStreamAddCallback(Handle stream, void (*function)(Handle, int, void*), void* data) {
  function(stream, kSuccess, data);
  return kSuccess;
}

STAND_IN int cudaFuncGetAttributes(FunctionAttributes* into) {
  const int built_for = options().card.capability == 89 ? 86 : options().card.capability;
  return answer(into, FunctionAttributes{0, 0, 0, attribute(kMaxThreadsPerBlock), 32, built_for, built_for, 0,
                                         attribute(kSharedMemoryPerBlockOptin)});
}

STAND_IN int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* /*kernel*/, int threads) {
  return answer(blocks, threads > 512 ? 1 : 2);
}

STAND_IN int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* kernel, int threads) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads);
}

STAND_IN int cudaLibraryLoadData(Handle* library) { return answer(library, new_handle()); }
STAND_IN int cudaLibraryGetKernel(Handle* kernel) { return answer(kernel, new_handle()); }
STAND_IN int __cudaGetKernel(Handle* kernel) { return answer(kernel, new_handle()); }
STAND_IN Handle __cudaRegisterFatBinary() { return new_handle(); }

STAND_IN int __cudaPopCallConfiguration(Dimensions* grid, Dimensions* block, std::size_t* shared_bytes,
                                        Handle* stream) {
  *grid = *block = {1, 1, 1};
  *shared_bytes = 0;
  return answer(stream, nullptr);
}

DOES_NOTHING(__cudaRegisterFatBinaryEnd)
DOES_NOTHING(__cudaRegisterFunction)
DOES_NOTHING(__cudaRegisterVar)
DOES_NOTHING(__cudaUnregisterFatBinary)
DOES_NOTHING(__cudaPushCallConfiguration)
DOES_NOTHING(__cudaLaunchKernel)
DOES_NOTHING(cudaLaunchKernel)
DOES_NOTHING(cudaLaunchKernelExC)
DOES_NOTHING(cudaLaunchCooperativeKernel)
DOES_NOTHING(cudaFuncSetAttribute)
DOES_NOTHING(cudaKernelSetAttributeForDevice)
DOES_NOTHING(cudaLibraryUnload)
DOES_NOTHING(cudaMemcpyToSymbol)
DOES_NOTHING(cudaDeviceSynchronize)
DOES_NOTHING(cudaDeviceEnablePeerAccess)
DOES_NOTHING(cudaStreamDestroy)
DOES_NOTHING(cudaStreamQuery)
DOES_NOTHING(cudaStreamSynchronize)
DOES_NOTHING(cudaStreamWaitEvent)
DOES_NOTHING(cudaThreadExchangeStreamCaptureMode)
DOES_NOTHING(cudaEventDestroy)
DOES_NOTHING(cudaEventQuery)
DOES_NOTHING(cudaEventRecord)
DOES_NOTHING(cudaEventRecordWithFlags)
DOES_NOTHING(cudaEventSynchronize)
DOES_NOTHING(cudaProfilerStart)
DOES_NOTHING(cudaProfilerStop)
// NOLINTEND(readability-identifier-naming,bugprone-reserved-identifier)

}  // namespace memprobe::gpu

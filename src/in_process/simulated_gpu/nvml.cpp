// NVML, by which PyTorch counts devices, and which its allocator needs for expandable segments.

#include <cstdlib>

#include "in_process/simulated_gpu/gpu.h"

namespace memprobe::gpu {
namespace {

constexpr int kNvmlNotSupported = 3;

struct MemoryInfo {
  std::int64_t total;
  std::int64_t free;
  std::int64_t used;
};

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,bugprone-reserved-identifier): these are NVIDIA's names
DOES_NOTHING(nvmlInit)
DOES_NOTHING(nvmlInit_v2)
DOES_NOTHING(nvmlInitWithFlags)
DOES_NOTHING(nvmlShutdown)

/// A script may pick any card of the machine that it was written for.
STAND_IN int nvmlDeviceGetCount_v2(unsigned* count) {
  return answer(count, options().gpus != 0 && std::getenv("CUDA_VISIBLE_DEVICES") != nullptr ? kMostSimulatedGpus
                                                                                             : options().gpus);
}

STAND_IN int nvmlDeviceGetHandleByIndex_v2(unsigned /*index*/, Handle* device) { return answer(device, new_handle()); }
STAND_IN int nvmlDeviceGetHandleByPciBusId_v2(const char* /*name*/, Handle* device) {
  return answer(device, new_handle());
}
STAND_IN int nvmlSystemGetCudaDriverVersion_v2(int* version) { return answer(version, kDriverVersion); }
STAND_IN int nvmlDeviceGetComputeRunningProcesses(Handle /*device*/, unsigned* count) { return answer(count, 0); }
STAND_IN int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNvmlNotSupported; }
STAND_IN int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNvmlNotSupported; }

STAND_IN int nvmlDeviceGetMemoryInfo(Handle /*device*/, MemoryInfo* into) {
  const std::int64_t free = free_memory(current_gpu());
  return answer(into, MemoryInfo{options().card.memory_bytes, free, options().card.memory_bytes - free});
}

/// Its first word is a version, whose low bits are its size. Zeros say that there is no fabric.
STAND_IN int nvmlDeviceGetGpuFabricInfoV(Handle /*device*/, std::uint32_t* info) {
  std::memset(info + 1, 0, (*info & 0xffffU) - sizeof *info);
  return kSuccess;
}
// NOLINTEND(readability-identifier-naming,bugprone-reserved-identifier)

}  // namespace memprobe::gpu

// What a card says of itself.

#include <dlfcn.h>

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <string_view>

#include "in_process/simulated_gpu/gpu.h"

namespace memprobe::gpu {
namespace {

/// NVIDIA's programming guide lists these by compute capability.
struct Limits {
  int threads;
  int blocks;
  int shared_kib;
};

Limits limits_of(int capability) {
  switch (capability) {
    case 75: return {1024, 16, 64};
    case 80: return {2048, 32, 163};
    case 86: return {1536, 16, 99};
    case 89:
    case 120: return {1536, 24, 99};
    default: return {2048, 32, 227};
  }
}

}  // namespace

int visible_gpus() {
  const char* chosen = std::getenv("CUDA_VISIBLE_DEVICES");
  if (chosen == nullptr) return options().gpus;
  const std::string_view list = chosen;
  return list.empty() || list[0] == '-' ? 0
                                        : std::min(options().gpus, 1 + static_cast<int>(std::ranges::count(list, ',')));
}

int& current_gpu() {
  static thread_local int gpu = 0;
  return gpu;
}

/// The real runtime answers this without a driver.
int runtime_version() {
  for (const char* name : {"libcudart.so.13", "libcudart.so.12"}) {
    void* library = dlopen(name, RTLD_LAZY | RTLD_NOLOAD);
    if (library == nullptr) continue;
    auto* const ask = reinterpret_cast<int (*)(int*)>(dlsym(library, "cudaRuntimeGetVersion"));
    int version = 0;
    const bool has_answered = ask != nullptr && ask(&version) == 0;
    dlclose(library);
    if (has_answered) return version;
  }
  dlerror();
  return kDriverVersion;
}

int attribute(int number) {
  const SimulatedCard& card = options().card;
  const Limits limits = limits_of(card.capability);
  const int reserved_shared_bytes = card.capability >= 80 ? 1024 : 0;
  switch (number) {
    case kMaxThreadsPerBlock:
    case kMaxBlockDimX:
    case kMaxBlockDimY: return 1024;
    case kMaxBlockDimZ: return 64;
    case kMaxGridDimX: return INT_MAX;
    case kMaxGridDimY:
    case kMaxGridDimZ: return 65'535;
    case kSharedMemoryPerBlock: return 48 << 10;
    case kTotalConstantMemory:
    case kRegistersPerBlock:
    case kRegistersPerMultiprocessor: return 64 << 10;
    case kWarpSize: return 32;
    case kClockRate:
    case kMemoryClockRate: return 1'400'000;
    case kMemoryBusWidth: return 4096;
    case kMultiprocessorCount: return card.processors;
    case kL2CacheSize: return static_cast<int>(card.cache_bytes);
    case kThreadsPerMultiprocessor: return limits.threads;
    case kBlocksPerMultiprocessor: return limits.blocks;
    case kCapabilityMajor: return card.capability / 10;
    case kCapabilityMinor: return card.capability % 10;
    case kSharedMemoryPerBlockOptin: return limits.shared_kib << 10;
    case kSharedMemoryPerMultiprocessor: return (limits.shared_kib << 10) + reserved_shared_bytes;
    case kReservedSharedMemoryPerBlock: return reserved_shared_bytes;
    case kClusterLaunch: return card.capability >= 90 ? 1 : 0;
    case kUnifiedAddressing:
    case kCooperativeLaunch:
    case kVirtualMemoryManagement: return 1;
    default: return 0;  // the others are features, which it lacks
  }
}

void describe_card(char* properties, const PropertiesLayout& layout, int gpu) {
  const SimulatedCard& card = options().card;
  const auto put = [&](std::size_t offset, auto value) { std::memcpy(properties + offset, &value, sizeof value); };
  const auto size_of = [](Attribute number) { return static_cast<std::size_t>(attribute(number)); };
  std::memset(properties, 0, layout.size);
  put(0, card.name);
  put(kAtUuid, gpu + 1);
  put(kAtTotalMemory, card.memory_bytes);
  put(kAtSharedMemoryPerBlock, size_of(kSharedMemoryPerBlock));
  put(kAtRegistersPerBlock, attribute(kRegistersPerBlock));
  put(kAtWarpSize, attribute(kWarpSize));
  for (int number = kMaxThreadsPerBlock; number <= kMaxGridDimZ; ++number)
    put(kAtThreadsPerBlock + sizeof(int) * static_cast<std::size_t>(number - kMaxThreadsPerBlock), attribute(number));
  put(kAtMajor, attribute(kCapabilityMajor));
  put(kAtMinor, attribute(kCapabilityMinor));
  put(layout.multiprocessor_count, card.processors);
  put(layout.memory_bus_width, attribute(kMemoryBusWidth));
  put(layout.l2_cache_size, attribute(kL2CacheSize));
  put(layout.threads_per_multiprocessor, attribute(kThreadsPerMultiprocessor));
  put(layout.shared_memory_per_multiprocessor, size_of(kSharedMemoryPerMultiprocessor));
  put(layout.registers_per_multiprocessor, attribute(kRegistersPerMultiprocessor));
  put(layout.shared_memory_per_block_optin, size_of(kSharedMemoryPerBlockOptin));
  put(layout.blocks_per_multiprocessor, attribute(kBlocksPerMultiprocessor));
}

Handle new_handle() {
  static std::atomic<std::uintptr_t> last = 0x1000;
  return reinterpret_cast<Handle>(last += 16);
}

Handle library_handle() {
  constexpr std::size_t kBytes = 64 << 10;
  return std::calloc(1, kBytes);
}

}  // namespace memprobe::gpu

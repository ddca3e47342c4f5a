#pragma once

// The numbers and layouts of NVIDIA's interfaces that the stand-in needs.

#include <cstddef>
#include <cstdint>

namespace memprobe::gpu {

/// The runtime and the driver number these alike.
enum Status : int {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNoDevice = 100,
  kInvalidDevice = 101,
  kNotSupported = 801
};

enum Attribute : int {
  kMaxThreadsPerBlock = 1,
  kMaxBlockDimX = 2,
  kMaxBlockDimY = 3,
  kMaxBlockDimZ = 4,
  kMaxGridDimX = 5,
  kMaxGridDimY = 6,
  kMaxGridDimZ = 7,
  kSharedMemoryPerBlock = 8,
  kTotalConstantMemory = 9,
  kWarpSize = 10,
  kRegistersPerBlock = 12,
  kClockRate = 13,
  kMultiprocessorCount = 16,
  kMemoryClockRate = 36,
  kMemoryBusWidth = 37,
  kL2CacheSize = 38,
  kThreadsPerMultiprocessor = 39,
  kUnifiedAddressing = 41,
  kCapabilityMajor = 75,
  kCapabilityMinor = 76,
  kSharedMemoryPerMultiprocessor = 81,
  kRegistersPerMultiprocessor = 82,
  kCooperativeLaunch = 95,
  kSharedMemoryPerBlockOptin = 97,
  kVirtualMemoryManagement = 102,
  kBlocksPerMultiprocessor = 106,
  kReservedSharedMemoryPerBlock = 111,
  kClusterLaunch = 120,
};

/// Where `cudaDeviceProp` has the fields that moved between CUDA 12 and 13.
struct PropertiesLayout {
  std::size_t size;
  std::size_t multiprocessor_count;
  std::size_t memory_bus_width;
  std::size_t l2_cache_size;
  std::size_t threads_per_multiprocessor;
  std::size_t shared_memory_per_multiprocessor;
  std::size_t registers_per_multiprocessor;
  std::size_t shared_memory_per_block_optin;
  std::size_t blocks_per_multiprocessor;
};
inline constexpr PropertiesLayout kPropertiesOfCuda12{1032, 388, 612, 616, 624, 640, 648, 696, 712};
inline constexpr PropertiesLayout kPropertiesOfCuda13{1008, 384, 592, 596, 604, 624, 632, 672, 688};

/// Where both have the others.
enum PropertyOffset : std::size_t {
  kAtUuid = 256,
  kAtTotalMemory = 288,
  kAtSharedMemoryPerBlock = 296,
  kAtRegistersPerBlock = 304,
  kAtWarpSize = 308,
  kAtThreadsPerBlock = 320,  ///< the three limits of a block and those of a grid follow
  kAtMajor = 360,
  kAtMinor = 364,
};

/// The start of `cudaFuncAttributes`.
struct FunctionAttributes {
  std::size_t shared_bytes;
  std::size_t constant_bytes;
  std::size_t local_bytes;
  int threads_per_block;
  int registers;
  int ptx_version;
  int binary_version;
  int cache_mode;
  int dynamic_shared_bytes;
};

enum MemoryType : int { kUnregisteredMemory, kHostMemory, kDeviceMemory };

/// The start of `cudaPointerAttributes`.
struct PointerAttributes {
  MemoryType type;
  int device;
  const void* on_device;
  const void* on_host;
};

struct Dimensions {
  unsigned x, y, z;
};

/// cuDNN's kinds of descriptor, their attributes, and the types of those.
enum CudnnNumber : int {
  kCudnnNotSupported = 3000,
  kEngineDescriptor = 2,
  kHeuristicsDescriptor = 4,
  kPlanDescriptor = 5,
  kDeviceDescriptor = 38,
  kHeuristicsDevice = 204,
  kConfigWorkspaceSize = 303,
  kPlanConfig = 401,
  kPlanWorkspaceSize = 402,
  kEngineDevice = 1307,
  kDeviceAsJson = 2702,
  kHandleType = 0,
  kInt64Type = 3,
  kDescriptorType = 15,
  kCharType = 24,
};

}  // namespace memprobe::gpu

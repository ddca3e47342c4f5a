// cuDNN. The real library chooses the engines and says what workspaces they need, which it can do from a description
// of the card. Only the plans that would run those engines are stood in for.

#include <dlfcn.h>

#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "in_process/simulated_gpu/gpu.h"

namespace memprobe::gpu {
namespace {

constexpr std::int64_t kNoWorkspace = -1;

template <typename... Arguments>
int real_cudnn(const char* name, Arguments... arguments) {
  static void* const library = dlopen("libcudnn.so.9", RTLD_LAZY | RTLD_NOLOAD);
  auto* const function = reinterpret_cast<int (*)(Arguments...)>(library != nullptr ? dlsym(library, name) : nullptr);
  if (function == nullptr) return not_simulated("a cuDNN other than version 9", kCudnnNotSupported);
  const bool asked = std::exchange(asks_without_device, true);
  const int status = function(arguments...);
  asks_without_device = asked;
  return status;
}

std::string card_as_json() {
  const SimulatedCard& card = options().card;
  std::string text =
      R"({"maxBlockSize":[1024,1024,64],"maxGridSize":[2147483647,65535,65535],"deviceName":"simulated")";
  for (const auto& [name, value] : std::initializer_list<std::pair<const char*, std::int64_t>>{
           {"deviceVer", card.capability * 10},
           {"multiProcessorCount", card.processors},
           {"maxSharedMemoryPerBlock", attribute(kSharedMemoryPerBlock)},
           {"maxSharedMemoryPerBlockOptin", attribute(kSharedMemoryPerBlockOptin)},
           {"reservedSharedMemoryPerBlock", attribute(kReservedSharedMemoryPerBlock)},
           {"maxRegistersPerSM", attribute(kRegistersPerMultiprocessor)},
           {"maxThreadsPerSM", attribute(kThreadsPerMultiprocessor)},
           {"maxCtasPerSM", attribute(kBlocksPerMultiprocessor)},
           {"regsPerBlock", attribute(kRegistersPerBlock)},
           {"totalGlobalMem", card.memory_bytes},
           {"smClockRateKHz", attribute(kClockRate)},
           {"memClockRateKHz", attribute(kMemoryClockRate)},
           {"l2CacheSize", card.cache_bytes},
           {"maxThreadsPerBlock", attribute(kMaxThreadsPerBlock)},
           {"warpSize", attribute(kWarpSize)},
           {"supportCoopLaunch", 1},
           {"pciDeviceId", 0},
           {"isTccDriver", 0},
           {"cudaDeviceId", 0},
           {"driverVer", runtime_version()}})
    text += std::string(",\"") + name + "\":" + std::to_string(value);
  return text + "}";
}

Handle described_card() {
  if (!stand_in_for_cudnns_cublas()) not_simulated("the cuBLAS that cuDNN calls");
  const std::string text = card_as_json();
  Handle card = nullptr;
  if (real_cudnn("cudnnBackendCreateDescriptor", kDeviceDescriptor, &card) != 0 ||
      real_cudnn("cudnnBackendSetAttribute", card, kDeviceAsJson, kCharType, std::ssize(text) + 1, text.c_str()) != 0 ||
      real_cudnn("cudnnBackendFinalize", card) != 0)
    not_simulated("this version of cuDNN, which cannot answer without a device");
  return card;
}

class Plans {
 public:
  void set(Handle plan, std::int64_t workspace_bytes) {
    const std::lock_guard lock(mutex_);
    workspaces_[plan] = workspace_bytes;
  }

  void forget(Handle plan) {
    const std::lock_guard lock(mutex_);
    workspaces_.erase(plan);
  }

  /// None for another kind of descriptor.
  std::optional<std::int64_t> workspace_of(Handle plan) {
    const std::lock_guard lock(mutex_);
    const auto found = workspaces_.find(plan);
    return found == workspaces_.end() ? std::nullopt : std::optional(found->second);
  }

 private:
  std::mutex mutex_;
  std::map<Handle, std::int64_t> workspaces_;
};

Plans& plans() {
  static auto* const kept = new Plans;
  return *kept;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,bugprone-reserved-identifier): these are NVIDIA's names
STAND_IN int cudnnCreate(Handle* handle) { return answer(handle, library_handle()); }
STAND_IN int cudnnGetStream(Handle /*handle*/, Handle* stream) { return answer(stream, nullptr); }
STAND_IN std::size_t cudnnGetCudartVersion() { return static_cast<std::size_t>(runtime_version()); }

STAND_IN int cudnnBackendCreateDescriptor(int kind, Handle* made) {
  const int status = real_cudnn(__func__, kind, made);
  if (status == 0 && kind == kPlanDescriptor) plans().set(*made, kNoWorkspace);
  if (status != 0 || (kind != kHeuristicsDescriptor && kind != kEngineDescriptor)) return status;
  static Handle card = described_card();
  return real_cudnn("cudnnBackendSetAttribute", *made, kind == kEngineDescriptor ? kEngineDevice : kHeuristicsDevice,
                    kDescriptorType, std::int64_t{1}, &card);
}

STAND_IN int cudnnBackendDestroyDescriptor(Handle descriptor) {
  plans().forget(descriptor);
  return real_cudnn(__func__, descriptor);
}

STAND_IN int cudnnBackendSetAttribute(Handle descriptor, int name, int type, std::int64_t count, const void* values) {
  if (type == kHandleType) return kSuccess;
  if (!plans().workspace_of(descriptor)) return real_cudnn(__func__, descriptor, name, type, count, values);
  std::int64_t found = 0;
  std::int64_t bytes = 0;
  if (name == kPlanConfig && real_cudnn("cudnnBackendGetAttribute", *static_cast<const Handle*>(values),
                                        kConfigWorkspaceSize, kInt64Type, std::int64_t{1}, &found, &bytes) == 0)
    plans().set(descriptor, bytes);
  return kSuccess;
}

STAND_IN int cudnnBackendFinalize(Handle descriptor) {
  const std::optional<std::int64_t> bytes = plans().workspace_of(descriptor);
  return bytes ? (bytes == kNoWorkspace ? +kCudnnNotSupported : 0) : real_cudnn(__func__, descriptor);
}

STAND_IN int cudnnBackendGetAttribute(Handle descriptor, int name, int type, std::int64_t room, std::int64_t* count,
                                      void* values) {
  const std::optional<std::int64_t> bytes = plans().workspace_of(descriptor);
  if (!bytes) return real_cudnn(__func__, descriptor, name, type, room, count, values);
  if (name == kPlanWorkspaceSize && values != nullptr) answer(static_cast<std::int64_t*>(values), *bytes);
  return count == nullptr ? kSuccess : answer(count, name == kPlanWorkspaceSize ? 1 : 0);
}

// Batch normalisation needs next to no workspace.
STAND_IN int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(Handle /*handle*/, int /*mode*/, int /*fused*/,
                                                                      Handle /*x*/, Handle /*z*/, Handle /*y*/,
                                                                      Handle /*scale*/, Handle /*activation*/,
                                                                      std::size_t* bytes) {
  return answer(bytes, 0);
}
STAND_IN int cudnnGetBatchNormalizationBackwardExWorkspaceSize(Handle /*handle*/, int /*mode*/, int /*fused*/,
                                                               Handle /*x*/, Handle /*y*/, Handle /*dy*/, Handle /*dz*/,
                                                               Handle /*dx*/, Handle /*scale*/, Handle /*activation*/,
                                                               std::size_t* bytes) {
  return answer(bytes, 0);
}
STAND_IN int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(Handle /*handle*/, int /*mode*/, int /*fused*/,
                                                                  Handle /*activation*/, Handle /*x*/,
                                                                  std::size_t* bytes) {
  return answer(bytes, 0);
}

DOES_NOTHING(cudnnDestroy)
DOES_NOTHING(cudnnSetStream)
DOES_NOTHING(cudnnBackendExecute)
DOES_NOTHING(cudnnBatchNormalizationForwardTrainingEx)
DOES_NOTHING(cudnnBatchNormalizationForwardInference)
DOES_NOTHING(cudnnBatchNormalizationBackwardEx)
DOES_NOTHING(cudnnSpatialTfGridGeneratorForward)
DOES_NOTHING(cudnnSpatialTfGridGeneratorBackward)
DOES_NOTHING(cudnnSpatialTfSamplerForward)
DOES_NOTHING(cudnnSpatialTfSamplerBackward)
// The sizes that these give are known only with a device.
NOT_SIMULATED(cudnnDropoutGetStatesSize, kCudnnNotSupported)
NOT_SIMULATED(cudnnSetDropoutDescriptor, kCudnnNotSupported)
NOT_SIMULATED(cudnnGetRNNWeightSpaceSize, kCudnnNotSupported)
NOT_SIMULATED(cudnnGetRNNTempSpaceSizes, kCudnnNotSupported)
NOT_SIMULATED(cudnnGetCTCLossWorkspaceSize, kCudnnNotSupported)
NOT_SIMULATED(cudnnGetCTCLossWorkspaceSize_v8, kCudnnNotSupported)
NOT_SIMULATED(cudnnGetConvolutionForwardAlgorithm_v7, kCudnnNotSupported)
NOT_SIMULATED(cudnnGetConvolutionForwardWorkspaceSize, kCudnnNotSupported)
NOT_SIMULATED(cudnnFindConvolutionForwardAlgorithmEx, kCudnnNotSupported)
// NOLINTEND(readability-identifier-naming,bugprone-reserved-identifier)

}  // namespace memprobe::gpu

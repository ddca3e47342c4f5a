// NVIDIA's other libraries take memory of their own, which is known only with a device. Each is refused at its door.

#include "in_process/simulated_gpu/gpu.h"

namespace memprobe::gpu {

// NOLINTBEGIN(readability-identifier-naming): these are NVIDIA's names
NOT_SIMULATED(cufftCreate, kInvalidValue)
NOT_SIMULATED(cufftPlan1d, kInvalidValue)
NOT_SIMULATED(cufftPlan2d, kInvalidValue)
NOT_SIMULATED(cufftPlan3d, kInvalidValue)
NOT_SIMULATED(cufftPlanMany, kInvalidValue)
NOT_SIMULATED(cusolverDnCreate, kInvalidValue)
NOT_SIMULATED(cusolverSpCreate, kInvalidValue)
NOT_SIMULATED(cusparseCreate, kInvalidValue)
NOT_SIMULATED(cusparseLtInit, kInvalidValue)
NOT_SIMULATED(curandCreateGenerator, kInvalidValue)
// NOLINTEND(readability-identifier-naming)

}  // namespace memprobe::gpu

// CUDA kernels for the selftest. Each has a fault when `planted` is true, and is its own clean twin when it is false.

#include <cuda_runtime.h>

#include <cstring>

namespace {

constexpr int kThreads = 64;

/// pytorch#93095: the grid is rounded up, and the surplus blocks have no range check.
__global__ void surplus_blocks(const float* in, float* out, int count, bool planted) {
  const int row = static_cast<int>(blockIdx.x);
  if (threadIdx.x != 0 || (!planted && row >= count)) return;
  const float value = *static_cast<const volatile float*>(in + row);
  if (row < count) out[row] = value;
}

__global__ void write_past_end(const float* in, float* out, int count, bool planted) {
  const int i = static_cast<int>(threadIdx.x);
  if (blockIdx.x == 0 && i < count + (planted ? 1 : 0)) out[i] = i < count ? in[i] : 0;
}

__global__ void read_unset(const float* in, float* out, int count, bool planted) {
  const int i = static_cast<int>(threadIdx.x);
  if (blockIdx.x == 0 && i < count) out[i] = planted ? out[i] + in[i] : in[i];
}

__global__ void missing_barrier(const float* in, float* out, int count, bool planted) {
  __shared__ float values[kThreads];
  const int i = static_cast<int>(threadIdx.x);
  values[i] = in[i % count];
  if (!planted) __syncthreads();
  if (blockIdx.x == 0 && i < count) out[i] = values[kThreads - 1 - i];
}

__global__ void trap(const float* in, float* out, int count, bool planted) {
  const int i = static_cast<int>(threadIdx.x);
  if (planted) __trap();
  if (blockIdx.x == 0 && i < count) out[i] = in[i];
}

}  // namespace

/// `count` is at most 63. Returns the launch's error, or null.
extern "C" const char* memprobe_launch_planted(const char* name, const float* in, float* out, int count, bool planted) {
  const struct {
    const char* name;
    void (*kernel)(const float*, float*, int, bool);
  } kernels[] = {{"surplus_blocks", surplus_blocks},
                 {"write_past_end", write_past_end},
                 {"read_unset", read_unset},
                 {"missing_barrier", missing_barrier},
                 {"trap", trap}};
  for (const auto& entry : kernels) {
    if (std::strcmp(entry.name, name) != 0) continue;
    entry.kernel<<<(count + 3) / 4 * 4, kThreads>>>(in, out, count, planted);
    const cudaError_t error = cudaGetLastError();
    return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
  }
  return "there is no such planted kernel";
}

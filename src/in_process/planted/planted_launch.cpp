// Launches the kernels of planted_kernels.ptx for the selftest's operator.

#include "in_process/kernels/launch.h"
#include "planted_kernels.h"

/// Returns the driver's error code, or 0.
extern "C" [[gnu::visibility("default")]] int memprobe_launch_planted(const char* name, const float* input,
                                                                      const float* output, unsigned count,
                                                                      unsigned planted) {
  namespace kernels = memprobe::kernels;
  void* kernel = nullptr;
  if (const int error = kernels::load(kPlantedKernels, name, kernel)) return error;
  std::array<void*, 4> parameters{&input, &output, &count, &planted};
  const bool by_block = std::strcmp(name, "surplus_blocks") == 0;
  return kernels::launch(kernel, by_block ? (count + 3) / 4 * 4 : 1, by_block ? 1 : 64, parameters.data());
}

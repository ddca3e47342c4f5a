// Takes the place of cuda_gpu.cpp where the build finds no cuda.h.

#include "common/base/errors.h"
#include "in_process/worker/cuda/gpu.h"

namespace memprobe {
namespace {

[[noreturn]] void refuse() {
  throw CannotCheck(Obstacle::no_gpu,
                    "no CUDA support: this memprobe was built without CUDA's headers, so it cannot use a CUDA driver; "
                    "configure it again with "
                    "-DMEMPROBE_CUDA_INCLUDE=FOLDER");
}

}  // namespace

GpuList list_gpus() { refuse(); }
std::unique_ptr<Gpu> open_gpu(int /*index*/) { refuse(); }

}  // namespace memprobe

// cuBLAS. PyTorch gives it a workspace from its own allocator, so nothing here takes memory.

#include "in_process/simulated_gpu/gpu.h"

#pragma weak memprobe_redirect

namespace memprobe::gpu {

// NOLINTBEGIN(readability-identifier-naming,bugprone-reserved-identifier): these are NVIDIA's names
STAND_IN int cublasCreate_v2(Handle* handle) { return answer(handle, library_handle()); }
STAND_IN int cublasLtCreate(Handle* handle) { return answer(handle, library_handle()); }
STAND_IN int cublasGetPointerMode_v2(Handle /*handle*/, int* mode) { return answer(mode, 0); }
STAND_IN int cublasGetMathMode(Handle /*handle*/, int* mode) { return answer(mode, 0); }

STAND_IN int cublasLtMatmulAlgoGetHeuristic(Handle /*handle*/, Handle /*product*/, Handle /*a*/, Handle /*b*/,
                                            Handle /*c*/, Handle /*d*/, Handle /*wishes*/, int /*most*/, void* results,
                                            int* count) {
  constexpr std::size_t kResultBytes = 96;
  std::memset(results, 0, kResultBytes);
  return answer(count, 1);
}

DOES_NOTHING(cublasDestroy_v2)
DOES_NOTHING(cublasLtDestroy)
DOES_NOTHING(cublasSetStream_v2)
DOES_NOTHING(cublasSetWorkspace_v2)
DOES_NOTHING(cublasSetMathMode)
DOES_NOTHING(cublasSetPointerMode_v2)
DOES_NOTHING(cublasSetSmCountTarget)
DOES_NOTHING(cublasLtMatmul)
DOES_NOTHING(cublasGemmEx)
DOES_NOTHING(cublasGemmBatchedEx)
DOES_NOTHING(cublasGemmStridedBatchedEx)
DOES_NOTHING(cublasSgemmEx)
DOES_NOTHING(cublasDotEx)
DOES_NOTHING(cublasSdot_v2)
DOES_NOTHING(cublasDdot_v2)
DOES_NOTHING(cublasCdotu_v2)
DOES_NOTHING(cublasCdotc_v2)
DOES_NOTHING(cublasZdotu_v2)
DOES_NOTHING(cublasZdotc_v2)

// NOLINTNEXTLINE(cppcoreguidelines-macro-usage)
#define IN_EACH_TYPE(name) \
  DOES_NOTHING(cublasS##name) DOES_NOTHING(cublasD##name) DOES_NOTHING(cublasC##name) DOES_NOTHING(cublasZ##name)
IN_EACH_TYPE(gemm_v2)
IN_EACH_TYPE(gemv_v2)
IN_EACH_TYPE(gemmBatched)
IN_EACH_TYPE(gemmStridedBatched)
IN_EACH_TYPE(trsm_v2)
IN_EACH_TYPE(trsmBatched)
IN_EACH_TYPE(getrfBatched)
IN_EACH_TYPE(getrsBatched)
IN_EACH_TYPE(geqrfBatched)
// NOLINTEND(readability-identifier-naming,bugprone-reserved-identifier)

bool stand_in_for_cudnns_cublas() {
  const auto redirect = [](const char* name, auto* function) {
    return memprobe_redirect != nullptr && memprobe_redirect(name, reinterpret_cast<const void*>(function));
  };
  return redirect("cublasLtCreate", cublasLtCreate) && redirect("cublasLtDestroy", cublasLtDestroy) &&
         redirect("cublasLtMatmulAlgoGetHeuristic", cublasLtMatmulAlgoGetHeuristic);
}

}  // namespace memprobe::gpu

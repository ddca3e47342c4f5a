#pragma once

// Runs memprobe's own PTX in the current CUDA context. It needs no CUDA header and no C++ runtime, so that a library
// which is preloaded into a user's program can do it too. Each function gives the driver's error code, or 0.

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

#include "memprobe/sanitizer_tool.h"
#include "proof_kernels.h"

namespace memprobe::kernels {

template <typename... Arguments>
int call_driver(const char* name, Arguments... arguments) {
  constexpr int kNotInitialised = 3;
  void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  if (driver == nullptr) return kNotInitialised;
  const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, name));
  dlclose(driver);  // whoever loaded it still holds it
  return function == nullptr ? kNotInitialised : function(arguments...);
}

inline int load(const char* ptx, const char* name, void*& kernel) {
  void* module = nullptr;
  const int error = call_driver("cuModuleLoadData", &module, ptx);
  return error != 0 ? error : call_driver("cuModuleGetFunction", &kernel, module, name);
}

inline int launch(void* kernel, unsigned blocks, unsigned threads, void** parameters) {
  void* const none = nullptr;
  return call_driver("cuLaunchKernel", kernel, blocks, 1U, 1U, threads, 1U, 1U, 0U, none, parameters, none);
}

inline int load_proof(SanitizerTool tool, std::uint64_t serial, void*& kernel) {
  auto ptx = std::to_array(kProofKernels);
  const auto name = proof_kernel_name(tool, serial);
  std::copy_n(name.data(), std::strlen(name.data()), std::strstr(ptx.data(), proof_kernel_name(tool, 0).data()));
  return load(ptx.data(), name.data(), kernel);
}

/// All but the allocation may fail once the sanitizer has seen the fault. Its log tells.
inline int run_proof(void* kernel) {
  std::uint64_t block = 0;
  if (const int error = call_driver("cuMemAlloc_v2", &block, std::size_t{256})) return error;
  std::array<void*, 1> parameters{&block};
  launch(kernel, 1, 64, parameters.data());
  call_driver("cuCtxSynchronize");
  call_driver("cuMemFree_v2", block);
  return 0;
}

}  // namespace memprobe::kernels

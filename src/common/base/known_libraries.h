#pragma once

// The libraries that are not the user's own. The preloaded library guards blocks by this list, and the supervisor
// chooses by it which frames to blame.

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

namespace memprobe {

enum class Owner : std::uint8_t {
  runtime,    ///< the Python interpreter and its standard modules, the C library, and what only they need
  libtorch,   ///< LibTorch, and the libraries that it needs
  extension,  ///< all other code
};

enum class LibraryRole : std::uint8_t {
  other,
  memprobe,
  libc,
  cxx_runtime,
  support,  ///< it only serves its caller, as an allocator or OpenMP does
  c10,      ///< known by what it defines, since distributions and wheels rename it
  interpreter,
  ffi,
  numpy,
  torch_cpu,
  libtorch,
  blas,
  backend,  ///< another library of kernels that LibTorch calls
};

struct KnownLibrary {
  std::string_view prefix;
  LibraryRole role = LibraryRole::other;
  Owner owner = Owner::extension;  ///< an extension's library belongs to whoever needs it
};

inline KnownLibrary known_library(std::string_view file_name) {
  using enum LibraryRole;
  constexpr Owner kRuntime = Owner::runtime;
  constexpr Owner kTorch = Owner::libtorch;
  static constexpr auto kKnown = std::to_array<KnownLibrary>({
      {"libc.so", libc, kRuntime},
      {"libc-", libc, kRuntime},
      {"libpthread", libc, kRuntime},
      {"libstdc++", cxx_runtime, kTorch},
      {"libc++.", cxx_runtime},
      {"ld-", support, kRuntime},
      {"libdl.", support, kRuntime},
      {"libdl-", support, kRuntime},
      {"libgcc_s", support, kRuntime},
      {"libnss_", support, kRuntime},
      {"libm.so", support},
      {"libgomp", support},
      {"libomp", support},
      {"libiomp", support},
      {"libc10", support, kTorch},
      {"libcuda.", support, kTorch},
      {"libcuda", support},
      {"libmemprobe", other, kRuntime},
      {"libpython", interpreter, kRuntime},
      {"python3", interpreter, kRuntime},
      {"libffi", ffi},
      {"_ctypes", ffi, kRuntime},
      {"_multiarray_", numpy},
      {"libtorch_cpu", torch_cpu, kTorch},
      {"libtorch_", libtorch, kTorch},
      {"libtorch.", libtorch, kTorch},
      {"libtorch", libtorch},
      {"libmkl", blas, kTorch},
      {"libopenblas", blas},
      {"libscipy_openblas", blas},
      {"libblas", backend},
      {"liblapack", backend},
      {"libdnnl", backend},
      {"libsleef", backend},
      {"libcudnn", backend, kTorch},
      {"libnv", other, kTorch},
  });
  if (file_name == "python") return {file_name, interpreter, kRuntime};
  const auto* found =
      std::ranges::find_if(kKnown, [&](const KnownLibrary& one) { return file_name.starts_with(one.prefix); });
  return found == kKnown.end() ? KnownLibrary() : *found;
}

}  // namespace memprobe

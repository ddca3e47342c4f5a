#pragma once

#include <dlfcn.h>

#include <filesystem>
#include <string>

namespace memprobe {

/// The library that serves malloc in this process, with links resolved. The loader ignores an LD_PRELOAD that it cannot
/// open, so the environment does not tell.
inline std::string loaded_malloc_library(const void* malloc = dlsym(RTLD_DEFAULT, "malloc")) {
  Dl_info where{};
  if (dladdr(malloc, &where) == 0 || where.dli_fname == nullptr) return "unknown";
  std::error_code error;
  const auto resolved = std::filesystem::canonical(where.dli_fname, error);
  return error ? where.dli_fname : resolved.string();
}

}  // namespace memprobe

#pragma once

#include <dlfcn.h>

namespace memprobe {

/// A function as LibTorch finds it: in a preloaded or global library, else in the C++ runtime that came with LibTorch,
/// which is not global. Null when neither has it.
inline void* runtime_symbol(const char* name) {
  if (void* found = dlsym(RTLD_DEFAULT, name)) return found;
  void* runtime = dlopen("libstdc++.so.6", RTLD_LAZY | RTLD_NOLOAD);
  return runtime == nullptr ? nullptr : dlsym(runtime, name);
}

}  // namespace memprobe

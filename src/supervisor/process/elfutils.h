// libdw and libelf, loaded on first use: with their compressors they would add a tenth to the time of `align`.

#pragma once

#include <dlfcn.h>

#include <string>

#include "common/base/errors.h"

namespace memprobe {

/// Throws CannotCheck.
inline void* elfutils_symbol(const char* name) {
  static void* const library = dlopen("libdw.so.1", RTLD_LAZY);
  void* found = library == nullptr ? nullptr : dlsym(library, name);
  if (found == nullptr)
    throw CannotCheck(std::string("libdw.so.1 does not load, or lacks ") + name + "; install it (Debian: libdw1)");
  return found;
}

}  // namespace memprobe

/// The function of that name, with the type that its header gives it.
#define MEMPROBE_DW(name)                                                                     \
  ([] {                                                                                       \
    static const auto function = reinterpret_cast<decltype(&(name))>(elfutils_symbol(#name)); \
    return function;                                                                          \
  }())

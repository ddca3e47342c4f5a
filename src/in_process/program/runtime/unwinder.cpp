// Built for a glibc before 2.35, GCC's unwinder finds each frame's library with dl_iterate_phdr, which takes the
// loader's lock. This library has a private copy of the unwinder, and the build sends two of its calls here.

#include <cstddef>

#include "in_process/program/runtime/libraries.h"
#include "in_process/program/runtime/process.h"

namespace memprobe::guard {
namespace {

constinit thread_local const void* unwound_address = nullptr;

}  // namespace

extern "C" const void* __real__Unwind_Find_FDE(void* address, void* bases);

extern "C" const void* __wrap__Unwind_Find_FDE(void* address, void* bases) {
  const ScopedValue<const void*> unwinding(unwound_address, address);
  return __real__Unwind_Find_FDE(address, bases);
}

/// Lists only the library that is wanted. Without the loader's counters, the unwinder leaves its cache alone, for
/// which it counts on the lock.
extern "C" int __wrap_dl_iterate_phdr(int (*visit)(dl_phdr_info*, std::size_t, void*), void* context) {
  const LibraryInfo& library = library_of(unwound_address);
  // This library is finalised early in an exit, but never unloaded.
  if (library.presence != Presence::loaded && library.role != LibraryRole::memprobe) return 0;
  const auto segments = library.image.segments();
  dl_phdr_info listed{library.image.base(), library.path, segments.data(), static_cast<ElfW(Half)>(segments.size())};
  return visit(&listed, offsetof(dl_phdr_info, dlpi_adds), context);
}

}  // namespace memprobe::guard

#include "in_process/worker/heaps/heap.h"

#include <dlfcn.h>

#include "common/base/errors.h"
#include "in_process/worker/heaps/asan_heap.h"
#include "in_process/worker/heaps/valgrind_heap.h"

namespace memprobe {
namespace {

Heap find_guard_heap() {
  const auto* guard = static_cast<const GuardApi*>(dlsym(RTLD_DEFAULT, kGuardSymbol));
  if (guard == nullptr) throw CannotCheck(Obstacle::detector_failed, "the guard heap was not preloaded");
  return {.api = &guard->heap, .guard = guard, .fills = true};
}

}  // namespace

Heap start_heap(Sanitizer sanitizer) {
  switch (sanitizer) {
    case Sanitizer::guard: return find_guard_heap();
    case Sanitizer::valgrind: return start_valgrind_heap();
    case Sanitizer::asan: return start_asan_heap();
    default: return {};
  }
}

}  // namespace memprobe

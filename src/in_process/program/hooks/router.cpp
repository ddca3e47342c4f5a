// In a whole program, who calls malloc decides whether a block is guarded.

#include <cerrno>
#include <cstring>

#include "in_process/guard/router.h"
#include "in_process/program/counting/peak/peak.h"
#include "in_process/program/counting/samples.h"
#include "in_process/program/faults/blocks.h"
#include "in_process/program/faults/stepping.h"
#include "in_process/program/faults/unmapped.h"
#include "in_process/program/hooks/tensors.h"
#include "in_process/program/python/interpreter.h"
#include "in_process/program/runtime/process.h"

namespace memprobe::guard {
namespace {

/// The caller's library, if its blocks are to be guarded.
LibraryInfo* guarded_library(const void* caller) {
  if (program == nullptr || in_allocator) return nullptr;
  LibraryInfo& library = library_of(caller);
  if (proving) return counts_bytes() ? nullptr : &library;
  if (library.owner == Owner::runtime) {
    attach_when_python_is_ready();
    return nullptr;
  }
  if (counts_bytes()) {
    prove_guard_after_fork();
    return nullptr;
  }
  const GuardScope scope = settings->options.scope;
  // As it loads, LibTorch makes some hundred thousand blocks that are no kernel's scratch.
  const bool wanted =
      library.owner == Owner::extension ? scope != GuardScope::tensors : scope == GuardScope::all && has_made_a_tensor;
  if (!wanted || !under_test) return nullptr;
  prove_guard_after_fork();
  return &library;
}

template <typename Call>
void* in_platform(Call call) {
  const RecursionGuard guard;
  return call();
}

/// The platform may have run short of addresses that are only being kept closed.
template <typename Call>
void* from_platform(Call call) {
  void* block = in_platform(call);
  return block == nullptr && give_back_all() ? in_platform(call) : block;
}

void* allocate_for(LibraryInfo* library, const Allocation& allocation) {
  close_pages_if_left_open();
  if (library != nullptr) {
    const SavedErrno saved_errno;
    if (void* block = allocate_guarded(allocation, library)) return block;
  }
  void* block = from_platform([&] { return platform_allocate(allocation); });
  if (counts_bytes()) count_allocated(block, allocation.caller);
  if (block == nullptr && allocation.size_bytes != 0) note_refusal(allocation.size_bytes);
  return block;
}

void* reallocate_on_platform(void* block, std::size_t size_bytes, const void* caller) {
  if (counts_bytes()) count_freed(block);
  const auto reallocate = [&] { return platform_reallocate(block, size_bytes); };
  void* moved = size_bytes != 0 ? from_platform(reallocate) : in_platform(reallocate);
  if (counts_bytes()) count_allocated(moved == nullptr && size_bytes != 0 ? block : moved, caller, true);
  if (moved == nullptr && size_bytes != 0) note_refusal(size_bytes);
  return moved;
}

}  // namespace

void* allocate(const Allocation& allocation) { return allocate_for(guarded_library(allocation.caller), allocation); }

void release(void* block, Family family, const void* caller) {
  if (block == nullptr) return;
  const SavedErrno saved_errno;
  close_pages_if_left_open();
  if (release_guarded(block, family, caller)) return;
  if (counts_bytes()) count_freed(block);
  const RecursionGuard guard;
  const ScopedValue freeing(being_freed, address_of(block));
  platform_free(block);
}

void* reallocate(void* block, std::size_t size_bytes, const void* caller) {
  const Allocation allocation{.size_bytes = size_bytes, .caller = caller};
  LibraryInfo* library = guarded_library(caller);
  if (block == nullptr) return allocate_for(library, allocation);
  if (library == nullptr && !program_heap.size_of(block)) return reallocate_on_platform(block, size_bytes, caller);
  void* moved = size_bytes == 0 ? nullptr : allocate_for(library, allocation);
  if (moved == nullptr && size_bytes != 0) return nullptr;
  if (moved != nullptr) std::memcpy(moved, block, std::min(size_bytes, usable_size(block)));
  release(block, Family::malloc, caller);
  return moved;
}

/// A library may also carry a runtime within itself.
void* cxx_runtime_function(const char* name) {
  const LibraryInfo* runtime = library_with(LibraryRole::cxx_runtime);
  for (const LibraryInfo& library : known_libraries()) {
    if (runtime == nullptr && library.presence == Presence::loaded && library.image.defines(name)) runtime = &library;
  }
  return runtime == nullptr ? nullptr : bytes_at(runtime->image.function(name).begin);
}

std::size_t usable_size(void* block) {
  if (block == nullptr) return 0;
  const auto size_bytes = program_heap.size_of(block);
  return size_bytes ? *size_bytes : platform_usable_size(block);
}

}  // namespace memprobe::guard

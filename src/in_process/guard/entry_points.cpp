// The malloc family and every `operator new` and `delete`. jemalloc and its like define the operators themselves, so
// replacing malloc alone would miss std::vector.

#include <malloc.h>
#include <unistd.h>

#include <bit>
#include <cerrno>
#include <cstdlib>
#include <new>

#include "in_process/guard/router.h"

namespace {

using memprobe::guard::allocate;
using memprobe::guard::Family;
using memprobe::guard::kMallocAlignment;
using memprobe::guard::system_page_bytes;

/// Inlined, so that the return address is that of the entry point's caller.
[[gnu::always_inline]] inline void* aligned(std::size_t size_bytes, std::size_t alignment_bytes,
                                            Family family = Family::malloc) {
  if (alignment_bytes > SIZE_MAX / 2) return nullptr;
  const std::size_t alignment = alignment_bytes < kMallocAlignment ? kMallocAlignment : std::bit_ceil(alignment_bytes);
  return allocate({.size_bytes = size_bytes,
                   .alignment_bytes = alignment,
                   .caller = __builtin_return_address(0),
                   .family = family,
                   .names_alignment = alignment_bytes != 0});
}

[[gnu::always_inline]] inline void release(void* block, Family family = Family::malloc) {
  memprobe::guard::release(block, family, __builtin_return_address(0));
}

/// Returns if the program has a handler for this, which may have made room.
void refuse_new() {
  using memprobe::guard::cxx_runtime_function;
  const auto get_handler = reinterpret_cast<std::new_handler (*)()>(cxx_runtime_function("_ZSt15get_new_handlerv"));
  if (const std::new_handler handler = get_handler != nullptr ? get_handler() : nullptr) return handler();
  if (void* thrower = cxx_runtime_function("_ZSt17__throw_bad_allocv")) reinterpret_cast<void (*)()>(thrower)();
  std::abort();
}

[[gnu::always_inline]] inline void* new_block(std::size_t size_bytes, std::size_t alignment_bytes, Family family) {
  for (;; refuse_new()) {
    if (void* block = aligned(size_bytes, alignment_bytes, family)) return block;
  }
}

std::size_t product(std::size_t count, std::size_t size_bytes) {
  std::size_t total = 0;
  return __builtin_mul_overflow(count, size_bytes, &total) ? SIZE_MAX : total;
}

std::size_t bytes_of(std::align_val_t alignment) { return static_cast<std::size_t>(alignment); }

}  // namespace

#pragma GCC visibility push(default)

extern "C" {

void* malloc(std::size_t size) noexcept { return aligned(size, 0); }
void* aligned_alloc(std::size_t alignment, std::size_t size) noexcept { return aligned(size, alignment); }
void* memalign(std::size_t alignment, std::size_t size) noexcept { return aligned(size, alignment); }
void* valloc(std::size_t size) noexcept { return aligned(size, system_page_bytes()); }
void free(void* block) noexcept { release(block); }
std::size_t malloc_usable_size(void* block) noexcept { return memprobe::guard::usable_size(block); }

void* pvalloc(std::size_t size) noexcept {
  return aligned(product(size / system_page_bytes() + (size % system_page_bytes() != 0 ? 1 : 0), system_page_bytes()),
                 system_page_bytes());
}

void* calloc(std::size_t count, std::size_t size) noexcept {
  return allocate({.size_bytes = product(count, size), .zeroed = true, .caller = __builtin_return_address(0)});
}

void* realloc(void* block, std::size_t size) noexcept {
  return memprobe::guard::reallocate(block, size, __builtin_return_address(0));
}

void* reallocarray(void* block, std::size_t count, std::size_t size) noexcept {
  return memprobe::guard::reallocate(block, product(count, size), __builtin_return_address(0));
}

int posix_memalign(void** result, std::size_t alignment, std::size_t size) noexcept {
  if (!std::has_single_bit(alignment) || alignment < sizeof(void*)) return EINVAL;
  void* block = aligned(size, alignment);
  if (block == nullptr) return ENOMEM;
  *result = block;
  return 0;
}

}  // extern "C"

using Alignment = std::align_val_t;
using NoThrow = const std::nothrow_t&;
constexpr Family kSingle = Family::single_new;
constexpr Family kArray = Family::array_new;

void* operator new(std::size_t size) { return new_block(size, 0, kSingle); }
void* operator new[](std::size_t size) { return new_block(size, 0, kArray); }
void* operator new(std::size_t size, Alignment to) { return new_block(size, bytes_of(to), kSingle); }
void* operator new[](std::size_t size, Alignment to) { return new_block(size, bytes_of(to), kArray); }
void* operator new(std::size_t size, NoThrow) noexcept { return aligned(size, 0, kSingle); }
void* operator new[](std::size_t size, NoThrow) noexcept { return aligned(size, 0, kArray); }
void* operator new(std::size_t size, Alignment to, NoThrow) noexcept { return aligned(size, bytes_of(to), kSingle); }
void* operator new[](std::size_t size, Alignment to, NoThrow) noexcept { return aligned(size, bytes_of(to), kArray); }

void operator delete(void* block) noexcept { release(block, kSingle); }
void operator delete[](void* block) noexcept { release(block, kArray); }
void operator delete(void* block, std::size_t) noexcept { release(block, kSingle); }
void operator delete[](void* block, std::size_t) noexcept { release(block, kArray); }
void operator delete(void* block, Alignment) noexcept { release(block, kSingle); }
void operator delete[](void* block, Alignment) noexcept { release(block, kArray); }
void operator delete(void* block, NoThrow) noexcept { release(block, kSingle); }
void operator delete[](void* block, NoThrow) noexcept { release(block, kArray); }
void operator delete(void* block, std::size_t, Alignment) noexcept { release(block, kSingle); }
void operator delete[](void* block, std::size_t, Alignment) noexcept { release(block, kArray); }
void operator delete(void* block, Alignment, NoThrow) noexcept { release(block, kSingle); }
void operator delete[](void* block, Alignment, NoThrow) noexcept { release(block, kArray); }

#pragma GCC visibility pop

// A small allocator for the selftest. Built with SMALL_BLOCK_ALIGNMENT 8 it packs tiny blocks as jemalloc does, which
// is what broke ExecuTorch's loader; built with 16 it is the clean twin. It never reuses memory.

#include <array>
#include <atomic>
#include <cstddef>
#include <cstring>

namespace {

constexpr std::size_t kSmallBlockAlignment = SMALL_BLOCK_ALIGNMENT;

alignas(16) std::array<unsigned char, std::size_t{16} << 20U> pool;
std::atomic<std::size_t> used_bytes = 0;

void* take(std::size_t size_bytes) {
  const std::size_t alignment = size_bytes <= 8 ? kSmallBlockAlignment : 16;
  std::size_t used = used_bytes;
  std::size_t start = 0;
  do {
    start = (used + alignment - 1) / alignment * alignment;
    if (start >= pool.size() || size_bytes >= pool.size() - start) return nullptr;
  } while (!used_bytes.compare_exchange_weak(used, start + (size_bytes == 0 ? 1 : size_bytes)));
  return &pool[start];
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void* malloc(std::size_t size) noexcept { return take(size); }
void free(void* /*block*/) noexcept {}

void* calloc(std::size_t count, std::size_t size) noexcept {
  std::size_t total = 0;
  return __builtin_mul_overflow(count, size, &total) ? nullptr : take(total);
}

// A later block lies further on in the pool, so copying the new size stays inside it.
void* realloc(void* block, std::size_t size) noexcept {
  void* moved = take(size);
  return moved == nullptr || block == nullptr ? moved : std::memmove(moved, block, size);
}

}  // extern "C"
#pragma GCC visibility pop

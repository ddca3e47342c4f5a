#pragma once

// Tells whose code calls malloc.

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "target/guard/platform.h"

namespace memprobe::guard {

enum class Owner : std::uint8_t {
  runtime,    ///< the Python interpreter and its standard modules, the C library, and what only they need
  libtorch,   ///< LibTorch, and the libraries that it needs
  extension,  ///< all other code
};

struct LibraryInfo {
  std::uintptr_t base;
  Owner owner;
  bool is_torch_cpu;
  bool is_c10_or_torch;
  bool is_loader;
  bool is_memprobe;
  std::atomic<std::size_t> live_blocks;
  std::size_t site_count;  ///< `sites_mutex` guards it
  Site other_sites;        ///< stands for those that it has no room for
};

/// The library that holds the address. Code that lies in none, such as a JIT's, is one more extension. Thread-safe.
LibraryInfo& library_of(const void* address);

}  // namespace memprobe::guard

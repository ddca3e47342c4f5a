#pragma once

// ExecuTorch's data loaders, behind C types. memprobe compiles the other side against each install that it meets.

#include <cstddef>

namespace memprobe {

struct LoaderApi {
  /// Opens a file with MmapDataLoader, or else FileDataLoader. On failure it returns null, and sets ExecuTorch's error.
  void* (*open)(const char* path, bool mapped, std::size_t alignment_bytes, unsigned* error);
  /// The segment lives until the loader is closed.
  const void* (*load)(void* loader, std::size_t offset_bytes, std::size_t size_bytes, unsigned* error);
  void (*close)(void* loader);
};

inline constexpr const char* kLoaderSymbol = "memprobe_loader_api";

}  // namespace memprobe

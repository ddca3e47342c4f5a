#pragma once

#include <cstdint>

namespace memprobe {

/// Where reading a process's Python starts.
struct PythonPlace {
  std::uint32_t minor_version = 0;  ///< 0 in a process without Python
  std::uint32_t is_free_threaded = 0;
  std::uint64_t modules = 0;  ///< `sys.modules`; 0 before the interpreter has started, and after it has ended
  std::uint64_t thread = 0;   ///< any PyThreadState
};

}  // namespace memprobe

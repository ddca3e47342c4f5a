#pragma once

#include <cstdint>
#include <string>

namespace memprobe {

struct GpuInfo {
  int index = 0;  ///< among the visible ones
  std::string name;
  std::string uuid;
  std::uint64_t memory_bytes = 0;
  std::string driver;
  std::string driver_cuda;  ///< the newest CUDA that the driver supports
};

}  // namespace memprobe

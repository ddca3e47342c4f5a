#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/base/text.h"
#include "memprobe/evidence.h"
#include "supervisor/process/symbols.h"

namespace memprobe {

/// Somewhere to run cases, or a GPU that was asked for and cannot be had.
struct Device {
  std::string name;
  std::optional<int> gpu;
  std::optional<Trouble> obstacle;
  bool named_by_index = false;
};

struct Devices {
  std::vector<Device> chosen;
  std::vector<GpuInfo> visible;  ///< empty unless a GPU was asked for
};

/// `asked` holds `cpu`, `cuda` and `cuda:N`. The driver is loaded in a worker, and only for the latter two.
Devices find_devices(const Words& asked, Symbolizer& symbolizer);

}  // namespace memprobe

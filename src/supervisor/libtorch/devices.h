#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/base/text.h"
#include "memprobe/evidence.h"
#include "supervisor/process/symbols.h"
#include "supervisor/verdict/settings.h"

namespace memprobe {

/// Somewhere to run cases, or a device that was asked for and cannot be had.
struct Device {
  std::string name;
  std::optional<int> gpu;
  std::optional<Trouble> obstacle;
  bool named_by_index = false;
  std::string back_end;  ///< as in Settings
  std::string model;     ///< of such a device, where it says
};

struct Devices {
  std::vector<Device> chosen;
  std::vector<GpuInfo> visible;  ///< NVIDIA's; empty unless they were asked for
};

/// What `npu` or `npu:1` stands for, if it is there. Asks nobody.
Device device_named(const std::string& name);

/// The devices of `settings.devices`. NVIDIA's driver is asked in a worker, and the first LibTorch's Python about any
/// other type. Throws a UsageError for a type that it does not know.
Devices find_devices(const Settings& settings, Symbolizer& symbolizer);

/// The types besides the CPU that `--device all` stands for.
Words accelerator_types(Settings settings);

}  // namespace memprobe

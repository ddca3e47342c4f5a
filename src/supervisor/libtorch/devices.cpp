#include "supervisor/libtorch/devices.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/errors.h"
#include "common/base/numbers.h"
#include "supervisor/process/worker_handle.h"
#include "supervisor/verdict/diagnose.h"

namespace memprobe {
namespace {

std::vector<GpuInfo> ask_driver(Symbolizer& symbolizer) {
  WorkerHandle worker({}, symbolizer);
  const Observation seen = worker.run(ListGpusRequest{}, {.timeout_seconds = 120});
  if (const auto* list = std::get_if<GpuList>(&seen.evidence)) return list->gpus;
  if (const auto* trouble = std::get_if<Trouble>(&seen.evidence)) throw CannotCheck(*trouble);
  throw CannotCheck("the CUDA driver does not start: the process " + describe_ending(seen, "while it loaded it"));
}

}  // namespace

Devices find_devices(const Words& asked, Symbolizer& symbolizer) {
  Devices devices;
  std::optional<Trouble> obstacle;
  try {
    if (asked != Words{"cpu"}) devices.visible = ask_driver(symbolizer);
  } catch (const CannotCheck& error) {
    obstacle = error.trouble();
  }
  const auto add = [&](const Device& device) {
    const auto same = [&](const Device& other) { return other.name == device.name; };
    const auto known = std::find_if(devices.chosen.begin(), devices.chosen.end(), same);
    if (known == devices.chosen.end()) return devices.chosen.push_back(device);
    known->named_by_index = known->named_by_index || device.named_by_index;
  };
  for (const std::string& name : asked) {
    bool found = name == "cpu";
    if (found) add({name});
    for (const GpuInfo& gpu : devices.visible) {
      const std::string own_name = fmt::format("cuda:{}", gpu.index);
      if (name != "cuda" && name != own_name) continue;
      add({own_name, gpu.index, std::nullopt, name != "cuda"});
      found = true;
    }
    if (found) continue;
    const Trouble missing{Obstacle::no_gpu, fmt::format("there is no {}: the driver sees {}, numbered from 0", name,
                                                        counted(devices.visible.size(), "GPU"))};
    add({name, 0, obstacle.value_or(missing), name != "cuda"});
  }
  return devices;
}

}  // namespace memprobe

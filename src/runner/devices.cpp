#include "runner/devices.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/errors.h"
#include "core/numbers.h"
#include "probes/diagnose.h"
#include "runner/worker.h"

namespace memprobe {
namespace {

std::vector<GpuInfo> ask_driver(Symbolizer& symbolizer) {
  Worker worker({}, symbolizer);
  const Observation seen = worker.run(ListGpusRequest{}, {.timeout_seconds = 120});
  if (const auto* list = std::get_if<GpuList>(&seen.evidence)) return list->gpus;
  if (const auto* trouble = std::get_if<Trouble>(&seen.evidence)) throw CannotCheck(trouble->reason);
  throw CannotCheck(fmt::format("the CUDA driver does not start: the process that loaded it {}{}",
                                seen.ending == Ending::died ? describe_wait_status(seen.wait_status) : "hung",
                                last_words(seen.output_tail)));
}

}  // namespace

Devices find_devices(const Words& asked, Symbolizer& symbolizer) {
  Devices devices;
  std::string obstacle;
  try {
    if (asked != Words{"cpu"}) devices.visible = ask_driver(symbolizer);
  } catch (const CannotCheck& error) {
    obstacle = error.what();
  }
  const auto add = [&](const Device& device) {
    const auto same = [&](const Device& other) { return other.name == device.name; };
    if (std::none_of(devices.chosen.begin(), devices.chosen.end(), same)) devices.chosen.push_back(device);
  };
  for (const std::string& name : asked) {
    bool found = name == "cpu";
    if (found) add({name});
    for (const GpuInfo& gpu : devices.visible) {
      const std::string own_name = fmt::format("cuda:{}", gpu.index);
      if (name != "cuda" && name != own_name) continue;
      add({own_name, gpu.index});
      found = true;
    }
    if (!found)
      add({name, 0,
           obstacle.empty() ? fmt::format("there is no {}: the driver sees {}, numbered from 0", name,
                                          counted(devices.visible.size(), "GPU"))
                            : obstacle});
  }
  return devices;
}

}  // namespace memprobe

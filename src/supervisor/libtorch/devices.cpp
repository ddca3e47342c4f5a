#include "supervisor/libtorch/devices.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/errors.h"
#include "common/base/numbers.h"
#include "supervisor/libtorch/back_ends.h"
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

std::string type_in(const std::string& name) { return name.substr(0, name.find(':')); }

constexpr const char* kNeedsImport = "a back end from another package needs --import MODULE";

std::string types_in(const std::map<std::string, BackEndFacts>& found) {
  Words own;
  for (const auto& [type, facts] : found) {
    if (facts.is_own) own.push_back(type);
  }
  return own.empty() ? kNeedsImport : "this PyTorch has " + join(own, " and ");
}

/// The devices of one type, or why there are none.
struct DevicesOfType {
  Words models;
  std::optional<Trouble> obstacle;
  bool is_back_end = true;
};

class DeviceFinder {
 public:
  DeviceFinder(const Settings& settings, Symbolizer& symbolizer) : settings_(settings), symbolizer_(symbolizer) {}

  std::vector<GpuInfo> visible_gpus;

  const DevicesOfType& of_type(const std::string& type) {
    const auto [entry, is_new] = known_.try_emplace(type);
    if (is_new) entry->second = type == "cuda" ? cuda_devices() : back_end_devices(type);
    return entry->second;
  }

  /// A package that cannot be imported gives an error for the type that it may have had.
  Words own_types() {
    Words types;
    try {
      const std::optional<TorchInstall> install = torch_if_sound();
      if (!install || !may_have_back_end(*install, settings_.imports)) return {};
      for (const auto& [type, facts] : find_back_ends(*install, settings_.imports, {})) {
        if (facts.is_own) types.push_back(type);
      }
    } catch (const CannotCheck& error) {
      known_[types.emplace_back("accelerator")].obstacle = error.trouble();
    }
    return types;
  }

 private:
  [[nodiscard]] std::optional<TorchInstall> torch() const {
    return settings_.torches.empty() ? find_default_torch() : find_torch_at(settings_.torches[0]);
  }

  /// The cases on the CPU will say what is wrong with it.
  [[nodiscard]] std::optional<TorchInstall> torch_if_sound() const try { return torch(); } catch (const CannotCheck&) {
    return std::nullopt;
  }

  /// PyTorch calls AMD's GPUs `cuda` too.
  DevicesOfType cuda_devices() try {
    visible_gpus = ask_driver(symbolizer_);
    return {.models = Words(visible_gpus.size()), .is_back_end = false};
  } catch (const CannotCheck& error) {
    const std::optional<TorchInstall> install = torch_if_sound();
    if (install && !install->library("libtorch_hip.so").empty()) return back_end_devices("cuda");
    return {.obstacle = error.trouble(), .is_back_end = false};
  }

  [[nodiscard]] DevicesOfType back_end_devices(const std::string& type) const try {
    const bool is_likely = is_built_in_type(type) || !settings_.imports.empty();
    const std::optional<TorchInstall> install = is_likely ? torch() : torch_if_sound();
    const bool may_be_known = is_likely || (install && may_have_back_end(*install, {}));
    if (may_be_known && !install)
      throw CannotCheck(Obstacle::no_torch, "no LibTorch: python3 cannot import torch; name one with --torch PATH");
    const BackEndFacts facts =
        may_be_known ? find_back_ends(*install, settings_.imports, {type}).at(type) : BackEndFacts();
    if (!facts.is_known)
      throw UsageError(
          fmt::format("{} is not one of cpu, cuda, all, or another type that torch.device takes; {}", quote(type),
                      may_be_known ? types_in(find_back_ends(*install, settings_.imports, {})) : kNeedsImport));
    if (!facts.device_names.empty()) return {facts.device_names};
    const bool is_broken = facts.is_own && !facts.failure.empty();
    throw CannotCheck(is_broken ? Obstacle::failed : Obstacle::no_gpu,
                      fmt::format("no {} device: torch {} {}", type, install->version,
                                  facts.failure.empty() ? "sees none" : "cannot start one: " + facts.failure));
  } catch (const CannotCheck& error) {
    return {.obstacle = error.trouble()};
  }

  const Settings& settings_;
  Symbolizer& symbolizer_;
  std::map<std::string, DevicesOfType> known_;
};

void add_device(const Device& device, std::vector<Device>& chosen) {
  const auto known = std::ranges::find(chosen, device.name, &Device::name);
  if (known == chosen.end()) return chosen.push_back(device);
  known->named_by_index = known->named_by_index || device.named_by_index;
}

void add_devices_named(const std::string& name, const DevicesOfType& found, std::vector<Device>& chosen) {
  const std::string type = type_in(name);
  Device device{name, 0, std::nullopt, name != type, found.is_back_end ? type : ""};
  bool is_there = false;
  for (int index = 0; index < std::ssize(found.models); ++index) {
    Device one = device;
    one.name = fmt::format("{}:{}", type, index);
    one.gpu = index;
    one.model = found.models[static_cast<std::size_t>(index)];
    if (name != type && name != one.name) continue;
    add_device(one, chosen);
    is_there = true;
  }
  if (is_there) return;
  device.obstacle = found.obstacle.value_or(Trouble{
      Obstacle::no_gpu,
      fmt::format("there is no {}: {} sees {}, numbered from 0", name, found.is_back_end ? "PyTorch" : "the driver",
                  counted(found.models.size(), found.is_back_end ? "device" : "GPU"))});
  add_device(device, chosen);
}

}  // namespace

Device device_named(const std::string& name) {
  if (name == "cpu") return {name};
  const std::string type = type_in(name);
  return {.name = name,
          .gpu = static_cast<int>(read_integer(name.substr(name.find(':') + 1)).value_or(0)),
          .back_end = type == "cuda" ? "" : type};
}

Devices find_devices(const Settings& settings, Symbolizer& symbolizer) {
  DeviceFinder finder(settings, symbolizer);
  Words asked = settings.devices;
  const Words own = settings.all_devices ? finder.own_types() : Words();
  // A machine with another accelerator is not expected to have NVIDIA's as well.
  if (!own.empty() && !settings.names_a_gpu) {
    const std::optional<Trouble>& obstacle = finder.of_type("cuda").obstacle;
    if (obstacle && obstacle->obstacle == Obstacle::no_gpu) std::erase(asked, "cuda");
  }
  asked.insert(asked.end(), own.begin(), own.end());
  Devices devices;
  for (const std::string& name : asked) {
    name == "cpu" ? add_device({name}, devices.chosen)
                  : add_devices_named(name, finder.of_type(type_in(name)), devices.chosen);
  }
  devices.visible = finder.visible_gpus;
  return devices;
}

Words accelerator_types(Settings settings) {
  Symbolizer symbolizer;
  if (DeviceFinder(settings, symbolizer).own_types().empty()) return {"cuda"};
  settings.devices = {"cuda"};
  settings.all_devices = true;
  Words types;
  for (const Device& device : find_devices(settings, symbolizer).chosen) types.push_back(type_in(device.name));
  types.erase(std::unique(types.begin(), types.end()), types.end());
  return types;
}

}  // namespace memprobe

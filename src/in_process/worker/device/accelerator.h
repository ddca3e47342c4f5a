#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

namespace memprobe {

/// Memory on a device. NVIDIA's driver goes by the address, and PyTorch by its object for the storage.
struct DeviceBlock {
  std::uint64_t address = 0;
  void* storage = nullptr;
};

/// What the probes need of any device that is not the CPU. A call that fails throws CannotCheck, unless it says that it
/// returns the error.
class Accelerator {
 public:
  virtual ~Accelerator() = default;

  [[nodiscard]] virtual int index() const = 0;
  /// Both have finished when they return.
  virtual void copy_to_device(DeviceBlock to, std::span<const std::byte> from) = 0;
  virtual void copy_to_host(std::span<std::byte> to, DeviceBlock from) = 0;
  /// Waits for all work, and returns the error that any of it met.
  virtual std::optional<std::string> synchronize() = 0;
};

/// The device's side of a round trip is no larger than this, so that pinning more than the device holds can be checked.
inline constexpr std::size_t kTripBytes = std::size_t{16} << 20U;

/// Sends a pattern from `memory` through the block and back. Returns the first byte that did not come back as it went.
std::optional<std::uint64_t> round_trip(Accelerator& device, DeviceBlock block, std::span<std::byte> memory);

}  // namespace memprobe

#include "in_process/worker/device/accelerator.h"

#include <algorithm>

#include "common/base/random.h"

namespace memprobe {

std::optional<std::uint64_t> round_trip(Accelerator& device, DeviceBlock block, std::span<std::byte> memory) {
  const auto pattern = [](std::size_t i) { return static_cast<std::byte>(random_at(0, i / 8) >> (i % 8 * 8) | 1U); };
  for (std::size_t start = 0; start < memory.size(); start += kTripBytes) {
    const auto part = memory.subspan(start, std::min(kTripBytes, memory.size() - start));
    for (std::size_t i = 0; i < part.size(); ++i) part[i] = pattern(start + i);
    device.copy_to_device(block, part);
    std::fill(part.begin(), part.end(), std::byte{0});
    device.copy_to_host(part, block);
    for (std::size_t i = 0; i < part.size(); ++i) {
      if (part[i] != pattern(start + i)) return start + i;
    }
  }
  return std::nullopt;
}

}  // namespace memprobe

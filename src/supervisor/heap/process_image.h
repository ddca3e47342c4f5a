#pragma once

#include <sys/types.h>

#include "common/base/files.h"
#include "supervisor/heap/memory_image.h"

namespace memprobe::heap {

/// The memory of a live process, which goes on running.
class ProcessImage final : public MemoryImage {
 public:
  /// `memory` is its /proc/PID/mem, and must outlive this.
  ProcessImage(pid_t pid, const UniqueFd& memory);

  [[nodiscard]] bool read(Address address, std::span<std::byte> into) const override;
  [[nodiscard]] std::vector<Extent> touched_parts(Extent reserve) const override;

 private:
  pid_t pid_;
  int memory_;
  /// Shared memory and the pages of devices, in order. Reading those could allocate pages, or reach a device.
  std::vector<Extent> avoided_;
};

}  // namespace memprobe::heap

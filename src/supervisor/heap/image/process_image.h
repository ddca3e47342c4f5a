#pragma once

#include <sys/types.h>

#include <map>

#include "common/base/files.h"
#include "supervisor/heap/image/memory_image.h"

namespace memprobe::heap {

/// The memory of a live process, which goes on running.
class ProcessImage final : public MemoryImage {
 public:
  /// `memory` is its /proc/PID/mem, and must outlive this.
  ProcessImage(pid_t pid, const UniqueFd& memory);

  [[nodiscard]] bool read(Address address, std::span<std::byte> into) const override;
  [[nodiscard]] std::span<const Region> regions() const override { return regions_; }
  [[nodiscard]] std::vector<TouchedPages> touched_parts(Extent extent) const override;

 private:
  [[nodiscard]] bool read_in_process(Address address, std::span<std::byte> into) const;
  [[nodiscard]] UniqueFd open_file_of(const Region& region) const;

  pid_t pid_;
  int memory_;
  UniqueFd page_map_;  ///< gVisor has none
  std::vector<Region> regions_;
  std::map<Address, std::uint64_t> inodes_;  ///< by the start of a region
  /// Shared memory and the pages of devices, in order. Reading those could allocate pages, or reach a device.
  std::vector<Extent> avoided_;
};

}  // namespace memprobe::heap

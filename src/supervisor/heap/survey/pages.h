#pragma once

#include "memprobe/heap.h"
#include "supervisor/heap/image/memory_image.h"

namespace memprobe::heap {

/// Which of a process's pages were there, at one moment.
class Pages {
 public:
  explicit Pages(const MemoryImage& image);

  /// The start of the extent that is mapped without a gap.
  [[nodiscard]] Extent mapped_part_of(Extent extent) const;
  /// Without `count` and `used_bytes`.
  [[nodiscard]] HeldAmount amount_in(Extent extent) const;
  [[nodiscard]] std::int64_t resident_bytes_in(Extent extent) const;
  /// The resident pages in which malloc or Python may keep anything.
  [[nodiscard]] std::vector<Extent> heap_places() const;

  /// The resident bytes in all, those of files, and as static data those that were written in libraries.
  [[nodiscard]] ResidentAccount account() const;
  [[nodiscard]] std::span<const Region> regions() const { return regions_; }

 private:
  std::span<const Region> regions_;
  std::vector<TouchedPages> touched_;
};

}  // namespace memprobe::heap

#pragma once

#include "supervisor/heap/graph.h"
#include "supervisor/heap/survey/pages.h"

namespace memprobe::heap {

/// A block of this size is followed by itself, and smaller ones only in sums.
inline constexpr std::uint64_t kLargeBlockBytes = 64 << 10;

/// What the headers in the heaps of glibc's malloc say. Under another malloc they are not there, and this is empty.
class MallocChunks {
 public:
  MallocChunks(CachedMemory& memory, const Pages& pages) : memory_(memory), pages_(pages) {}

  void read_heaps(const std::function<void()>& count_work);

  [[nodiscard]] bool may_be_large_block(Address address) const;
  /// The size of the large block that malloc has given out at that address, or 0.
  [[nodiscard]] std::uint64_t large_block_at(Address address) const;
  [[nodiscard]] const std::vector<Extent>& large_free_chunks() const { return large_free_; }
  [[nodiscard]] std::int64_t resident_free_bytes() const { return resident_free_bytes_; }

 private:
  void read_heap(Extent heap, const std::function<void()>& count_work);
  void add_free(Extent chunk);

  CachedMemory& memory_;
  const Pages& pages_;
  std::vector<Extent> large_used_;
  std::vector<Extent> large_free_;
  std::int64_t resident_free_bytes_ = 0;
};

}  // namespace memprobe::heap

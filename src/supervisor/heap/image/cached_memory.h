#pragma once

#include <cstring>
#include <memory>
#include <string>

#include "supervisor/heap/image/memory_image.h"

namespace memprobe::heap {

/// Keeps a bounded copy of an image's pages. What cannot be read is zero.
class CachedMemory {
 public:
  static constexpr std::size_t kPageBytes = 4096;
  static constexpr std::size_t kUsualBytes = 32 << 20;

  /// `most_bytes` is rounded down to a power of two.
  explicit CachedMemory(const MemoryImage& image, std::size_t most_bytes = kUsualBytes);

  template <typename Value = std::uint64_t>
  Value read(Address address) {
    Value value;
    const std::size_t within = address % kPageBytes;
    if (tags_[slot_of(address)] == tag_of(address) && within + sizeof value <= kPageBytes) {
      std::memcpy(&value, &bytes_[slot_of(address) * kPageBytes + within], sizeof value);
    } else {
      copy(address, std::as_writable_bytes(std::span(&value, 1)));
    }
    return value;
  }

  /// The word that is there now. The copy stays as it is, so that its pages still fit each other.
  [[nodiscard]] std::uint64_t read_anew(Address address) const;

  void copy(Address address, std::span<std::byte> into);
  /// Up to a zero byte.
  std::string text_at(Address address, std::size_t most_bytes);
  /// Whether its first and its last page can be read.
  bool is_readable(Extent extent);
  /// Whether a running process has mapped it since its regions were listed.
  bool is_newly_mapped(Extent extent);

  /// Reads many pages at once, for one who will go through all of them.
  void load_all(Extent extent);

  /// The next read of that page, or of any, gives what is there now.
  void forget(Address address) { tags_[slot_of(address)] = 0; }
  void forget_all();

  [[nodiscard]] const MemoryImage& image() const { return image_; }

 private:
  static constexpr std::uint64_t kUnreadable = 2;

  [[nodiscard]] std::size_t slot_of(Address address) const { return address / kPageBytes & (pages_ - 1); }
  static std::uint64_t tag_of(Address address) { return address / kPageBytes * kPageBytes + 1; }
  /// Says whether the page could be read.
  bool load(Address address);
  bool load_pages(Address first, std::size_t count);

  const MemoryImage& image_;
  std::size_t pages_;
  std::vector<std::uint64_t> tags_;
  std::unique_ptr<std::byte[]> bytes_;  ///< untouched until they are needed
};

}  // namespace memprobe::heap

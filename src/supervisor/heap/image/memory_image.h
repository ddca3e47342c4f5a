#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace memprobe::heap {

using Address = std::uint64_t;

struct Extent {
  Address begin = 0;
  std::uint64_t size = 0;

  [[nodiscard]] Address end() const { return begin + size; }
  [[nodiscard]] bool holds(Address address) const { return address - begin < size; }
};

enum class Backing : std::uint8_t { anonymous, file, shared_memory, device };

/// By the name that the kernel gives a mapping.
constexpr Backing backing_of(std::string_view path) {
  for (const std::string_view prefix : {"/dev/shm/", "/memfd:", "/SYSV", "/dev/zero (deleted)"}) {
    if (path.starts_with(prefix)) return Backing::shared_memory;
  }
  if (path.starts_with("/dev/") || path.starts_with("anon_inode:")) return Backing::device;
  return path.starts_with('/') ? Backing::file : Backing::anonymous;
}

/// A mapping that the process may read.
struct Region : Extent {
  Backing backing = Backing::anonymous;
  bool is_writable = false;
  std::uint64_t file_offset = 0;
  std::string file;
};

/// Pages that are alike, and may hold anything but zeros.
struct TouchedPages : Extent {
  bool is_resident = true;
  bool is_of_file = false;  ///< and not the process's own copy
  bool is_shared = false;   ///< another process maps them too
};

/// The memory of another process. Any read may fail, and two reads of one place may differ.
class MemoryImage {
 public:
  virtual ~MemoryImage() = default;

  /// Says whether all of it could be read.
  [[nodiscard]] virtual bool read(Address address, std::span<std::byte> into) const = 0;
  /// In the order of their addresses.
  [[nodiscard]] virtual std::span<const Region> regions() const { return {}; }
  [[nodiscard]] virtual std::vector<TouchedPages> touched_parts(Extent extent) const { return {{extent}}; }
};

/// Reading any other address would only fail.
constexpr bool may_be_pointer(std::uint64_t word) { return word % 8 == 0 && word >> 20U != 0 && word >> 48U == 0; }

/// Of extents in order that do not overlap, those from the first that ends after the address.
template <typename Extents>
auto from_address(const Extents& extents, Address address) {
  const std::span all(extents);
  const auto first =
      std::partition_point(all.begin(), all.end(), [&](const Extent& one) { return one.end() <= address; });
  return all.subspan(static_cast<std::size_t>(first - all.begin()));
}

/// The one of those that holds the address, or null.
template <typename Extents>
const auto* extent_at(const Extents& extents, Address address) {
  const auto rest = from_address(extents, address);
  return !rest.empty() && rest[0].holds(address) ? rest.data() : nullptr;
}

/// Calls `visit` with each of those that overlaps `extent`, and with the overlap.
template <typename Extents, typename Visit>
void visit_overlaps(const Extents& extents, Extent extent, Visit visit) {
  for (const auto& one : from_address(extents, extent.begin)) {
    if (one.begin >= extent.end()) return;
    const Address begin = std::max(one.begin, extent.begin);
    visit(one, Extent{begin, std::min(one.end(), extent.end()) - begin});
  }
}

}  // namespace memprobe::heap

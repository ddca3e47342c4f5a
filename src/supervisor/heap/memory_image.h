#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace memprobe::heap {

using Address = std::uint64_t;

struct Extent {
  Address begin = 0;
  std::uint64_t size = 0;

  [[nodiscard]] Address end() const { return begin + size; }
  [[nodiscard]] bool holds(Address address) const { return address - begin < size; }
};

/// The memory of another process. Any read may fail, and two reads of one place may differ.
class MemoryImage {
 public:
  virtual ~MemoryImage() = default;

  /// Says whether all of it could be read.
  [[nodiscard]] virtual bool read(Address address, std::span<std::byte> into) const = 0;
  /// The parts of a reserve that may hold anything but zeros.
  [[nodiscard]] virtual std::vector<Extent> touched_parts(Extent reserve) const { return {reserve}; }
};

/// Reading any other address would only fail.
constexpr bool may_be_pointer(std::uint64_t word) { return word % 8 == 0 && word >> 20U != 0 && word >> 48U == 0; }

}  // namespace memprobe::heap

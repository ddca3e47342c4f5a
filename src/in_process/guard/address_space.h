#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>

namespace memprobe::guard {

struct AddressRange {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;

  [[nodiscard]] std::size_t size() const { return end - begin; }
  [[nodiscard]] bool holds(std::uintptr_t address) const { return address - begin < size(); }
};

/// Reserved, inaccessible addresses, which are claimed and given back in whole cells. A cell has room for all but very
/// large blocks, with their margins. The caller locks, except where a function says that it is signal-safe.
class AddressSpace {
 public:
  /// Whoever claimed a cell. 0 is nobody.
  using Owner = std::uint16_t;

  /// Takes up to 16 TiB, and at most one part in `share` of what `ulimit -v` allows. False when that is too little.
  bool reserve(unsigned share);
  [[nodiscard]] std::size_t size_bytes() const { return all_.size(); }
  /// The closed bytes that belong on each side of a block of that size.
  [[nodiscard]] std::size_t margin_for(std::size_t block_bytes) const;

  /// None when there is no gap of that size.
  std::optional<AddressRange> claim(std::size_t bytes, Owner owner);
  /// The range must be as `reserve` or `renew` left it.
  void give_back(AddressRange range);

  /// Both are signal-safe.
  [[nodiscard]] bool contains(std::uintptr_t address) const { return all_.holds(address); }
  [[nodiscard]] Owner owner_at(std::uintptr_t address) const;

  /// Maps the range afresh, which closes it, drops its pages and undoes whatever a program did to them, such as mlock.
  /// After a failure there may be a hole, which anyone may fill.
  [[nodiscard]] static bool renew(AddressRange range);
  /// Fills such a hole. False when any of the range is mapped, by whomever.
  [[nodiscard]] static bool fill_hole(AddressRange range);

 private:
  void set_owner(std::size_t first, std::size_t count, Owner owner);

  AddressRange all_;
  std::size_t cell_bytes_ = 0;
  std::size_t cell_count_ = 0;
  std::size_t lowest_free_ = 0;  ///< no cell below this is free
  std::atomic<Owner>* owners_ = nullptr;
};

}  // namespace memprobe::guard

#pragma once

#include <cstddef>
#include <cstdint>

#include "in_process/guard/platform.h"

namespace memprobe::guard {

/// A hash table from a non-zero address to a trivial `Entry`. It lives in its own pages, since it serves malloc, and
/// it is never destroyed, since blocks are freed until the process ends. The caller locks.
/// Keys that are known to lie 2^`kGapBits` or more apart get cells side by side, so a heap that is filled in order
/// misses the cache less.
template <typename Entry, unsigned kGapBits = 0>
class AddressTable {
 public:
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] std::size_t footprint_bytes() const { return capacity_ * sizeof(Cell); }

  /// For a reader in another process. Each cell is a key and its entry.
  [[nodiscard]] const void* cells() const { return cells_; }
  [[nodiscard]] std::size_t capacity() const { return capacity_; }

  /// For a walk in small steps, which may go round and round. It is 0 for an empty cell.
  [[nodiscard]] std::uintptr_t key_at(std::size_t turn) const { return size_ == 0 ? 0 : cells_[turn % capacity_].key; }

  Entry* find(std::uintptr_t key) {
    if (size_ == 0) return nullptr;
    Cell& cell = cells_[position_of(key)];
    return cell.key == key ? &cell.entry : nullptr;
  }

  /// False when there is no memory for it.
  bool insert(std::uintptr_t key, const Entry& entry) {
    if (2 * (size_ + 1) > capacity_ && !grow()) return false;
    Cell& cell = cells_[position_of(key)];
    if (cell.key != key) ++size_;
    cell = {key, entry};
    return true;
  }

  /// The key must be present. Later cells move up into the hole, so that no tombstones pile up.
  void erase(std::uintptr_t key) {
    const std::size_t mask = capacity_ - 1;
    std::size_t hole = position_of(key);
    for (std::size_t i = (hole + 1) & mask; cells_[i].key != 0; i = (i + 1) & mask) {
      if (((i - home_of(cells_[i].key)) & mask) < ((i - hole) & mask)) continue;
      cells_[hole] = cells_[i];
      hole = i;
    }
    cells_[hole].key = 0;
    --size_;
  }

  void clear() {
    if (cells_ != nullptr) unmap_pages(cells_, footprint_bytes());
    *this = {};
  }

  template <typename Visit>
  void for_each(Visit visit) {
    for (std::size_t i = 0; i < capacity_ && size_ != 0; ++i) {
      if (cells_[i].key != 0) visit(cells_[i].key, cells_[i].entry);
    }
  }

 private:
  struct Cell {
    std::uintptr_t key;
    Entry entry;
  };

  [[nodiscard]] std::size_t home_of(std::uintptr_t key) const {
    constexpr unsigned kRunBits = kGapBits == 0 ? 0 : 3;
    const std::uintptr_t place = key >> kGapBits;
    return (((place >> kRunBits) * 0x9e3779b97f4a7c15 >> 32U) + place % (1U << kRunBits)) & (capacity_ - 1);
  }

  /// The cell that holds the key, or the empty one where it would go.
  [[nodiscard]] std::size_t position_of(std::uintptr_t key) const {
    std::size_t i = home_of(key);
    while (cells_[i].key != 0 && cells_[i].key != key) i = (i + 1) & (capacity_ - 1);
    return i;
  }

  bool grow() {
    AddressTable larger;
    larger.capacity_ = capacity_ == 0 ? 4096 : 2 * capacity_;
    larger.cells_ = static_cast<Cell*>(map_pages(larger.footprint_bytes()));
    if (larger.cells_ == nullptr) return false;
    for_each([&](std::uintptr_t key, const Entry& entry) { larger.insert(key, entry); });
    if (cells_ != nullptr) unmap_pages(cells_, footprint_bytes());
    *this = larger;
    return true;
  }

  Cell* cells_ = nullptr;
  std::size_t capacity_ = 0;
  std::size_t size_ = 0;
};

}  // namespace memprobe::guard

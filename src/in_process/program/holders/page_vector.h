#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <span>

#include "in_process/guard/platform.h"

namespace memprobe::guard {

/// A growing array of trivial items in pages of its own, so that it leaves no trace in the program's heap.
template <typename Item>
class PageVector {
 public:
  [[nodiscard]] std::uint32_t size() const { return size_; }
  [[nodiscard]] bool ran_out() const { return ran_out_; }
  [[nodiscard]] Item* begin() const { return items_; }
  [[nodiscard]] Item* end() const { return items_ + size_; }
  Item& operator[](std::size_t position) const { return items_[position]; }

  /// False when there is no memory for them.
  bool append(std::span<const Item> more) {
    if (!make_room(size_ + more.size())) return false;
    size_ = static_cast<std::uint32_t>(std::ranges::copy(more, end()).out - items_);
    return true;
  }
  bool push_back(const Item& item) { return append({&item, 1}); }

  /// Items that it never had are zero.
  bool resize(std::uint32_t size) {
    if (make_room(size)) size_ = size;
    return size_ == size;
  }

  void clear() {
    if (items_ != nullptr) unmap_pages(items_, capacity_ * sizeof(Item));
    *this = {};
  }

 private:
  bool make_room(std::size_t wanted) {
    if (wanted <= capacity_) return true;
    const std::size_t capacity = std::max({wanted, 2 * capacity_, std::size_t{4096}});
    void* pages = items_ == nullptr ? map_pages(capacity * sizeof(Item))
                                    : mremap(items_, capacity_ * sizeof(Item), capacity * sizeof(Item), MREMAP_MAYMOVE);
    ran_out_ = ran_out_ || pages == nullptr || pages == MAP_FAILED;
    if (ran_out_) return false;
    items_ = static_cast<Item*>(pages);
    capacity_ = capacity;
    return true;
  }

  Item* items_ = nullptr;
  std::size_t capacity_ = 0;
  std::uint32_t size_ = 0;
  bool ran_out_ = false;
};

}  // namespace memprobe::guard

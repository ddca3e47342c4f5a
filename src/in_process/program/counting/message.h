#pragma once

#include <algorithm>
#include <span>
#include <utility>

#include "in_process/guard/platform.h"

namespace memprobe::guard {

/// Bytes that are written under a lock, and sent after it. They have pages of their own, and so leave no trace in the
/// program's heap.
class Message {
 public:
  void send(const void* bytes, std::size_t size) {
    if (size_ + size > capacity_) make_room(size_ + size);
    if (!is_cut_) std::copy_n(static_cast<const char*>(bytes), size, pages_ + std::exchange(size_, size_ + size));
  }

  template <typename... Records>
  void add(const Records&... records) {
    (send(&records, sizeof records), ...);
  }

  /// Whether there was no room for some of it.
  [[nodiscard]] bool is_cut() const { return is_cut_; }
  [[nodiscard]] std::span<char> bytes() const { return {pages_, size_}; }

  /// It keeps its first few pages.
  void clear() { capacity_ > kFirstBytes || is_cut_ ? release() : void(size_ = 0); }

  void release() {
    if (pages_ != nullptr) unmap_pages(pages_, capacity_);
    *this = {};
  }

 private:
  static constexpr std::size_t kFirstBytes = 256 << 10;
  static constexpr std::size_t kMostBytes = 128 << 20;

  void make_room(std::size_t wanted) {
    const std::size_t capacity = std::max(2 * wanted, kFirstBytes);
    auto* pages = is_cut_ || wanted > kMostBytes ? nullptr : static_cast<char*>(map_pages(capacity));
    if ((is_cut_ = pages == nullptr)) return;
    std::copy_n(pages_, size_, pages);
    if (pages_ != nullptr) unmap_pages(pages_, capacity_);
    pages_ = pages;
    capacity_ = capacity;
  }

  char* pages_ = nullptr;
  std::size_t capacity_ = 0;
  std::size_t size_ = 0;
  bool is_cut_ = false;
};

}  // namespace memprobe::guard

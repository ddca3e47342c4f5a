#pragma once

#include <cstddef>
#include <cstdint>

#include "memprobe/guard.h"
#include "target/guard/canary.h"

namespace memprobe::guard {

/// A stretch of the arena that holds one block at a time, with closed margins on both sides.
struct Slot {
  std::uintptr_t begin;  ///< of the margin before it
  std::uintptr_t base;   ///< of the pages that can hold a block
  std::uintptr_t end;    ///< of the margin after it
  unsigned size_class;   ///< it has room for 2^size_class pages
  std::uint64_t run;     ///< in which its block was allocated
  Slack slack;           ///< spans the open pages
  BlockRecord block;
  Family family;
  const void* caller;
  Site* site;
  std::uint32_t stepped_pages;  ///< opened so that a faulting access could go on
  bool resident;                ///< its pages are closed, but still resident
  Slot* next;

  [[nodiscard]] std::size_t open_bytes() const { return slack.end - slack.begin; }
};

/// First in, first out. A slot is in one queue at most, and must not change while it is there.
class SlotQueue {
 public:
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] std::size_t open_bytes() const { return open_bytes_; }
  [[nodiscard]] std::size_t resident_bytes() const { return resident_bytes_; }

  void push(Slot& slot) {
    slot.next = nullptr;
    (head_ == nullptr ? head_ : tail_->next) = &slot;
    tail_ = &slot;
    ++size_;
    open_bytes_ += slot.open_bytes();
    resident_bytes_ += slot.resident ? slot.open_bytes() : 0;
  }

  Slot* pop() { return take_after(nullptr); }

  /// The first slot whose last block had this many open bytes, else the first of all.
  Slot* pop_best_for(std::size_t open_bytes) {
    constexpr int kMaxTries = 32;
    Slot* before = nullptr;
    int tries = 0;
    for (Slot* slot = head_; slot != nullptr && tries++ < kMaxTries; before = slot, slot = slot->next) {
      if (slot->open_bytes() == open_bytes) return take_after(before);
    }
    return pop();
  }

 private:
  Slot* take_after(Slot* before) {
    Slot*& link = before == nullptr ? head_ : before->next;
    Slot* slot = link;
    if (slot == nullptr) return nullptr;
    link = slot->next;
    if (tail_ == slot) tail_ = before;
    --size_;
    open_bytes_ -= slot->open_bytes();
    resident_bytes_ -= slot->resident ? slot->open_bytes() : 0;
    return slot;
  }

  Slot* head_ = nullptr;
  Slot* tail_ = nullptr;
  std::size_t size_ = 0;
  std::size_t open_bytes_ = 0;
  std::size_t resident_bytes_ = 0;
};

}  // namespace memprobe::guard

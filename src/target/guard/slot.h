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
  bool untouched;               ///< the pages that were opened for its block came as zeros from the system
  bool resident;                ///< its pages are closed, but still resident
  Slot* next;

  [[nodiscard]] std::size_t open_bytes() const { return slack.end - slack.begin; }
};

/// First in, first out. A slot is in one queue at most, and must not change while it is there.
class SlotQueue {
 public:
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] std::size_t open_bytes() const { return open_bytes_; }

  void push(Slot& slot) {
    slot.next = nullptr;
    (head_ == nullptr ? head_ : tail_->next) = &slot;
    tail_ = &slot;
    ++size_;
    open_bytes_ += slot.open_bytes();
  }

  Slot* pop() {
    Slot* slot = head_;
    if (slot == nullptr) return nullptr;
    head_ = slot->next;
    --size_;
    open_bytes_ -= slot->open_bytes();
    return slot;
  }

 private:
  Slot* head_ = nullptr;
  Slot* tail_ = nullptr;
  std::size_t size_ = 0;
  std::size_t open_bytes_ = 0;
};

}  // namespace memprobe::guard

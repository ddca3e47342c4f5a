#pragma once

#include <cassert>
#include <cstddef>
#include <cstdint>

#include "in_process/guard/address_space.h"
#include "in_process/guard/canary.h"
#include "memprobe/guard.h"

namespace memprobe::guard {

enum class SlotState : std::uint8_t {
  unused,       ///< the record has no addresses
  available,    ///< closed, and free for a block of its size class
  ready,        ///< open, with the pages of a freed block, and free for a block of that size
  live,         ///< open, with a block
  quarantined,  ///< closed, and kept out of use so that an access to its freed block faults
  lost,         ///< a system call failed on it, so its addresses are never touched again, and may be someone else's
};

/// Closed pages of a slot that were opened so that a faulting access could go on. Such a slot gets no further block.
struct SteppedPages {
  AddressRange range;   ///< spans them all
  std::uint32_t count;  ///< how often that range grew
  bool open;            ///< some are open now
};

/// A stretch of the arena that holds one block at a time, with closed margins on both sides.
struct Slot {
  SlotState state;
  bool holds_data;      ///< otherwise its pages are known to be zeros
  bool opened_clean;    ///< it held none when it was opened for its block
  unsigned size_class;  ///< it has room for 2^size_class pages
  AddressRange extent;  ///< with the margins
  AddressRange room;    ///< the pages that can hold a block
  Slack slack;          ///< spans the pages of its block
  SteppedPages stepped;
  std::uint64_t run;  ///< in which its block was allocated or freed
  BlockRecord block;
  Family family;
  const void* caller;
  Site* site;
  Slot* next;

  [[nodiscard]] AddressRange pages() const { return {slack.begin, slack.end}; }
  [[nodiscard]] bool is_open() const { return state == SlotState::live || state == SlotState::ready; }
  [[nodiscard]] bool holds_block_at(std::uintptr_t address) const {
    return state == SlotState::live && block.address == address;
  }

  void change([[maybe_unused]] SlotState from, SlotState to) {
    assert(state == from);
    state = to;
  }
};

/// First in, first out. A slot is in one queue at most, and must not change while it is there.
class SlotQueue {
 public:
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] std::size_t page_bytes() const { return page_bytes_; }

  void push(Slot& slot) {
    assert(slot.next == nullptr && (head_ == nullptr || tail_ != &slot));
    (head_ == nullptr ? head_ : tail_->next) = &slot;
    tail_ = &slot;
    ++size_;
    page_bytes_ += slot.pages().size();
  }

  Slot* pop() {
    Slot* slot = head_;
    if (slot == nullptr) return nullptr;
    head_ = slot->next;
    slot->next = nullptr;
    --size_;
    page_bytes_ -= slot->pages().size();
    return slot;
  }

 private:
  Slot* head_ = nullptr;
  Slot* tail_ = nullptr;
  std::size_t size_ = 0;
  std::size_t page_bytes_ = 0;
};

}  // namespace memprobe::guard

#pragma once

#include <array>
#include <atomic>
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
  bool resident;  ///< its pages are closed, but still resident
  Slot* next;
};

/// Reserved address space in which each block lies flush against inaccessible pages. The caller locks, except where
/// a function says that it is signal-safe.
class Arena {
 public:
  /// Each slot can cost two of the 65,530 mappings that Linux allows a process by default.
  static constexpr std::size_t kMaxSlots = 24'576;

  /// Takes as much address space as the process can spare. False when that is too little.
  bool reserve();
  [[nodiscard]] bool contains(std::uintptr_t address) const { return address - begin_ < size_bytes_; }

  /// Opens pages for a block, paints its slack and fills it. Null when slots, address space or mappings have run out.
  Slot* place(const Allocation& allocation, Placement placement, unsigned char fill, unsigned char canary);
  /// Closes the block's pages. The slot stays out of use until `end_quarantine`, unless no other can be had.
  /// With `keep_resident`, a large block's pages wait for the next run, which would otherwise have to fault them in
  /// again.
  void retire(Slot& slot, bool keep_resident);
  /// Returns how many slots had to leave the quarantine early.
  std::uint64_t end_quarantine();

  /// The slot whose pages or margins hold the address. Signal-safe.
  [[nodiscard]] Slot* slot_at(std::uintptr_t address) const;
  /// Opens one page until `end_quarantine`. Signal-safe, for one thread at a time.
  bool open_page(std::uintptr_t address, bool writable);

  [[nodiscard]] Slot* begin() const { return slots_; }
  [[nodiscard]] Slot* end() const { return slots_ + slot_count_.load(std::memory_order_acquire); }

 private:
  struct Queue {
    Slot* head = nullptr;
    Slot* tail = nullptr;

    void push(Slot& slot);
    Slot* pop();
  };

  Slot* take_slot(unsigned size_class);
  Slot* carve(unsigned size_class);
  void close_opened_pages();
  [[nodiscard]] bool is_large(unsigned size_class) const;
  /// Gives the pages of the block that the slot held back to the system, from `from` on.
  static void release_pages(Slot& slot, std::uintptr_t from);

  std::uintptr_t begin_ = 0;
  std::size_t size_bytes_ = 0;
  std::size_t page_bytes_ = 0;
  Slot* slots_ = nullptr;  ///< in the order of their addresses
  std::atomic<std::size_t> slot_count_ = 0;
  std::array<Queue, 64> available_{};
  std::array<Queue, 64> quarantined_{};
  std::array<Queue, 64> resident_{};
  std::uint64_t reused_slots_ = 0;
  std::array<std::uintptr_t, 4096> opened_pages_{};
  std::size_t opened_count_ = 0;
};

}  // namespace memprobe::guard

#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "memprobe/guard.h"
#include "target/guard/ready_slots.h"
#include "target/guard/slot.h"

namespace memprobe::guard {

/// When freed slots come back into use.
enum class Quarantine : std::uint8_t {
  until_run_ends,  ///< for one call, after which `end_quarantine` is called
  rolling,         ///< for a whole program: once enough later ones have been freed
};

/// Reserved address space in which each block lies flush against inaccessible pages. The caller locks, except where
/// a function says that it is signal-safe.
class Arena {
 public:
  /// Each slot can cost two of the 65,530 mappings that Linux allows a process by default.
  static constexpr std::size_t kMaxSlots = 24'576;

  /// Takes as much address space as the process can spare. False when that is too little.
  bool reserve(Quarantine quarantine = Quarantine::until_run_ends);
  /// How many blocks can be alive at once without taking slots from the quarantine.
  [[nodiscard]] std::size_t capacity() const;
  [[nodiscard]] bool contains(std::uintptr_t address) const { return address - begin_ < size_bytes_; }

  /// How far the canary reaches on each side of a block. A program makes too many blocks to paint whole pages.
  [[nodiscard]] std::size_t canary_reach() const { return quarantine_ == Quarantine::rolling ? 256 : page_bytes_; }

  /// Opens pages for a block, paints its slack and fills it. Null when slots, address space or mappings have run out.
  Slot* place(const Allocation& allocation, Placement placement, unsigned char fill, unsigned char canary);
  /// Closes the block's pages. The slot stays out of use for its quarantine, unless no other can be had.
  /// With `keep_resident`, a large block's pages wait for the next run, which would otherwise have to fault them in
  /// again.
  void retire(Slot& slot, bool keep_resident);
  /// Returns how many slots had to leave the quarantine early.
  std::uint64_t end_quarantine();

  /// The slot whose pages or margins hold the address. Signal-safe.
  [[nodiscard]] Slot* slot_at(std::uintptr_t address) const;
  /// Opens one page until the slot's quarantine ends. False once too many are open. Signal-safe, for one thread at a
  /// time.
  bool open_page(std::uintptr_t address, bool writable);

  [[nodiscard]] Slot* begin() const { return slots_; }
  [[nodiscard]] Slot* end() const { return slots_ + slot_count_.load(std::memory_order_acquire); }

 private:
  Slot* take_slot(unsigned size_class);
  /// Null on failure. The slot's `slack` spans the pages.
  Slot* open_slot(std::size_t open_bytes, std::size_t start_alignment);
  void retire_rolling(Slot& slot);
  void move_pages_to_ready_slot(const Slot& freed);
  void drop_surplus_ready_slots();
  void recycle(Slot& slot);

  Slot* carve(unsigned size_class);
  void close_opened_pages();
  static void close_stepped_pages(Slot& slot);
  [[nodiscard]] std::size_t least_margin_bytes() const;
  [[nodiscard]] bool is_large(unsigned size_class) const;
  /// Gives the pages of the block that the slot held back to the system, from `from` on.
  static void release_pages(Slot& slot, std::uintptr_t from);

  std::uintptr_t begin_ = 0;
  std::size_t size_bytes_ = 0;
  std::size_t page_bytes_ = 0;
  Slot* slots_ = nullptr;  ///< in the order of their addresses
  std::atomic<std::size_t> slot_count_ = 0;
  std::array<SlotQueue, 64> available_{};
  std::array<SlotQueue, 64> quarantined_{};
  std::array<SlotQueue, 64> resident_{};
  SlotQueue rolling_small_;
  SlotQueue rolling_large_;
  ReadySlots ready_;
  Quarantine quarantine_ = Quarantine::until_run_ends;
  std::size_t max_slots_ = kMaxSlots;
  std::uint64_t reused_slots_ = 0;
  std::array<std::uintptr_t, 4096> opened_pages_{};
  std::size_t opened_count_ = 0;
};

}  // namespace memprobe::guard

#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "in_process/guard/address_space.h"
#include "in_process/guard/slot.h"

namespace memprobe::guard {

/// The pages that a block needs.
struct PageRequest {
  std::size_t bytes;            ///< a multiple of the page size
  std::size_t alignment_bytes;  ///< of the first page

  [[nodiscard]] unsigned size_class() const;
};

/// The slots, and every system call on their pages. A Quarantine decides when a freed one comes back. The caller locks,
/// except where a function says that it is signal-safe.
class Arena {
 public:
  /// Each slot can cost two of the 65,530 mappings that Linux allows a process by default.
  static constexpr std::size_t kMaxSlots = 24'576;
  static constexpr std::size_t kSizeClasses = 64;

  /// Slots of up to 64 KiB keep their pages while closed, which spares the next block its page faults.
  static bool is_large(unsigned size_class);

  /// See `AddressSpace::reserve`.
  bool reserve(unsigned share);
  [[nodiscard]] std::size_t size_bytes() const { return space_.size_bytes(); }
  /// How many slots for ordinary blocks there can be, without those that were lost.
  [[nodiscard]] std::size_t capacity() const;

  /// An available slot, for the caller to open or recycle. If need be, those of other size classes give up their place.
  /// Null when slots or addresses have run out. A new slot with `own_mapping` is quicker to open and close, but counts
  /// against the process's mappings while it is closed too.
  Slot* take(unsigned size_class, bool own_mapping);
  /// Makes an available or a ready slot live. On failure the slot is no longer the caller's.
  [[nodiscard]] bool open(Slot& slot, PageRequest request);

  // These two put an open slot into quarantine. On failure it is lost.
  [[nodiscard]] bool close(Slot& slot);
  [[nodiscard]] bool close_and_drop_pages(Slot& slot);
  /// Hands the pages of a live slot on to another, which is then ready, and returns that. Null when they did not move.
  Slot* move_pages(const Slot& from);

  /// Takes back a slot that has left its quarantine, or was not opened.
  void recycle(Slot& slot);
  /// The same for one that is closed but has kept its pages.
  void drop_pages_and_recycle(Slot& slot);

  /// From now on, pages are unlocked as they close, so that freed blocks do not use up `ulimit -l`.
  void expect_locked_pages() { unlocks_ = true; }

  /// Opens the page at the address, or all those of a freed block there, until `close_stepped_pages`.
  [[nodiscard]] bool open_stepped_page(Slot& slot, std::uintptr_t address, bool writable);
  void close_stepped_pages();

  // The rest is signal-safe.
  [[nodiscard]] bool has_stepped_pages() const { return stepped_count_.load(std::memory_order_relaxed) != 0; }
  [[nodiscard]] bool contains(std::uintptr_t address) const;
  /// The slot whose pages or margins hold the address, or null.
  [[nodiscard]] Slot* slot_at(std::uintptr_t address) const;
  [[nodiscard]] Slot* begin() const { return slots_; }
  [[nodiscard]] Slot* end() const { return slots_ + record_count_; }

 private:
  Slot* carve(unsigned size_class, bool own_mapping);
  /// Gives an available slot's addresses and record back.
  void dissolve(Slot& slot);
  bool drop_pages(Slot& slot);
  void lose(Slot& slot);

  AddressSpace space_;
  Slot* slots_ = nullptr;
  std::size_t record_count_ = 0;  ///< that have ever been used
  std::size_t max_slots_ = 0;
  SlotQueue unused_;
  std::array<SlotQueue, kSizeClasses> available_{};
  std::atomic<std::size_t> lost_count_ = 0;
  unsigned failed_moves_ = 0;
  std::atomic<bool> unlocks_ = false;
  std::array<Slot*, 64> stepped_{};  ///< those with such pages open
  std::atomic<std::size_t> stepped_count_ = 0;
};

}  // namespace memprobe::guard

#pragma once

#include <algorithm>
#include <atomic>
#include <optional>

#include "in_process/guard/address_table.h"
#include "in_process/guard/rolling_quarantine.h"
#include "in_process/guard/run_quarantine.h"
#include "memprobe/guard.h"

namespace memprobe::guard {

using FaultHandler = void (*)(FaultKind, std::uintptr_t address, const BlockRecord&);
/// Equal for two addresses in one library.
using LibraryKey = std::size_t (*)(const void* address);

/// Hands out blocks with guard pages while its budget lasts, and with canaries alone after that. Thread-safe.
class GuardedHeap {
 public:
  /// Past either number, blocks of up to `kSmallBytes` get canaries only: each guarded block costs two mappings while
  /// it lives, and two system calls in all.
  static constexpr std::uint64_t kMaxLiveBlocks = 16'384;
  static constexpr std::uint64_t kMaxBlocksPerRun = 100'000;
  static constexpr std::size_t kSmallBytes = 65'536;

  void set_fault_handler(FaultHandler handler, LibraryKey library_key = library_at) {
    on_fault_ = handler;
    library_key_ = library_key;
  }

  bool begin_run(const GuardRun& run);
  GuardStats end_run();
  /// Begins a run that never ends, for a whole program. Its caller decides which blocks get guard pages.
  bool begin_program();
  /// Checks the canaries of all live blocks, unless another thread is using the heap.
  void check_live_blocks();
  [[nodiscard]] std::size_t spare_slots() const {
    const std::size_t capacity = rolling_.capacity();
    return capacity - std::min<std::size_t>(live_blocks_, capacity);
  }
  [[nodiscard]] std::size_t reserved_bytes() const { return arena_.size_bytes(); }
  [[nodiscard]] bool has_guard_pages(const void* block) const { return arena_.contains(address_of(block)); }

  /// Null when the block would pass the run's memory limit, or cannot be had.
  void* allocate(Allocation allocation, const char* name);
  /// For a whole program's block that is to have no guard pages. It is far quicker.
  void* allocate_with_canaries(Allocation& allocation);
  /// False when the block is the platform's.
  bool release(void* block, Family family = Family::malloc, const void* caller = nullptr, Trace trace = {});
  /// A quick test that is false for nearly all of the platform's blocks.
  [[nodiscard]] bool may_hold(const void* block) const {
    return has_guard_pages(block) || padded_filter_[filter_index(address_of(block))] != 0;
  }
  /// The size asked for, or none when the block is the platform's.
  std::optional<std::size_t> size_of(void* block);

  void expect_locked_pages() { arena_.expect_locked_pages(); }

  // These are for signal handlers.
  /// The block that the address is in or nearest to.
  bool find_block(std::uintptr_t address, BlockRecord& record) const;
  /// The same, if it is the heap that keeps the address closed, and not the program.
  bool find_guarding_block(std::uintptr_t address, BlockRecord& record) const;
  /// Lets a faulting access go on, until the run ends or `close_stepped_pages` is called. False when it must not.
  bool open_page(std::uintptr_t address, bool writable);
  [[nodiscard]] bool has_stepped_pages() const { return arena_.has_stepped_pages(); }
  void close_stepped_pages();

  pthread_mutex_t& mutex() { return mutex_; }

 private:
  /// A block of the platform's allocator with canaries on both sides.
  struct PaddedBlock {
    std::size_t size_bytes;
    std::uint64_t serial;
    const Site* site;
    const void* caller;  ///< for where there is no site
    std::uint32_t python_stack;
    std::uint8_t log2_bytes_before;
    unsigned char canary;
    bool tensor;

    [[nodiscard]] Slack slack_at(std::uintptr_t address) const;
  };

  static constexpr unsigned kFilterBits = 16;
  /// Blocks that lie side by side get counts side by side.
  static std::size_t filter_index(std::uintptr_t address) { return address / kMallocAlignment % (1U << kFilterBits); }

  [[nodiscard]] bool tracing() const;
  [[nodiscard]] bool whole_program() const { return quarantine_ == &rolling_; }
  /// The canaries around a slot's block. A program makes too many blocks to paint whole pages.
  [[nodiscard]] Slack canaries_of(const Slot& slot) const;
  /// Opens a slot, paints its canaries and fills the block. Null when there is none to be had.
  Slot* place(const Allocation& allocation, Placement placement, unsigned char fill, unsigned char canary);
  void* allocate_padded(const Allocation& allocation, unsigned char fill);
  /// Drops the alignment if the run asks for that, and returns the slack that goes with it.
  std::uint32_t squeeze(Allocation& allocation);
  /// Counts a tensor that has padding, and says whether the run marks it.
  bool takes_mark(const Allocation& allocation);
  void release_guarded(std::uintptr_t address, Family family, const void* caller, Trace trace);
  void check_family(const Slot& slot, Family family, const void* caller) const;
  void check_canary(const Slack& slack, const BlockRecord& block) const;
  void check_canary(std::uintptr_t address, const PaddedBlock& padded) const;

  pthread_mutex_t mutex_ = PTHREAD_MUTEX_INITIALIZER;
  FaultHandler on_fault_ = nullptr;
  LibraryKey library_key_ = nullptr;
  Arena arena_;
  RunQuarantine per_run_{arena_};
  RollingQuarantine rolling_{arena_};
  Quarantine* quarantine_ = &per_run_;
  AddressTable<PaddedBlock, 7> padded_;  ///< each has 128 bytes of canaries
  /// How many padded blocks have each index. It spares the platform's own blocks the lock.
  std::array<std::atomic<std::uint32_t>, std::size_t{1} << kFilterBits> padded_filter_{};
  GuardRun run_;
  GuardStats stats_;
  std::uint64_t run_number_ = 0;
  std::atomic<std::uint64_t> serial_ = 0;
  std::uint64_t first_serial_of_run_ = 0;
  std::atomic<std::uint64_t> live_blocks_ = 0;
  std::uint64_t live_bytes_ = 0;
};

}  // namespace memprobe::guard

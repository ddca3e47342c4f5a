#pragma once

#include <algorithm>
#include <atomic>
#include <optional>

#include "memprobe/guard.h"
#include "target/guard/address_table.h"
#include "target/guard/arena.h"

namespace memprobe::guard {

using FaultHandler = void (*)(FaultKind, std::uintptr_t address, const BlockRecord&);

/// Hands out blocks with guard pages while its budget lasts, and with canaries alone after that. Thread-safe.
class GuardedHeap {
 public:
  /// Past either number, blocks of up to `kSmallBytes` get canaries only: each guarded block costs two mappings while
  /// it lives, and two system calls in all.
  static constexpr std::uint64_t kMaxLiveBlocks = 16'384;
  static constexpr std::uint64_t kMaxBlocksPerRun = 100'000;
  static constexpr std::size_t kSmallBytes = 65'536;

  void set_fault_handler(FaultHandler handler) { on_fault_ = handler; }

  bool begin_run(const GuardRun& run);
  GuardStats end_run();
  /// Begins a run that never ends, for a whole program. Its caller decides which blocks get guard pages.
  bool begin_program();
  /// Checks the canaries of all live blocks, unless another thread is using the heap.
  void check_live_blocks();
  [[nodiscard]] std::size_t spare_slots() const {
    return arena_.capacity() - std::min<std::size_t>(live_blocks_, arena_.capacity());
  }
  [[nodiscard]] bool has_guard_pages(const void* block) const { return arena_.contains(address_of(block)); }

  /// Null when the block would pass the run's memory limit, or cannot be had.
  void* allocate(Allocation allocation, const char* name);
  /// False when the block is the platform's.
  bool release(void* block, Family family = Family::malloc, const void* caller = nullptr, Trace trace = {});
  /// A quick test that is false for nearly all of the platform's blocks.
  [[nodiscard]] bool may_hold(const void* block) const {
    return has_guard_pages(block) || padded_filter_[filter_index(address_of(block))] != 0;
  }
  /// The size asked for, or none when the block is the platform's.
  std::optional<std::size_t> size_of(void* block);

  /// Both are signal-safe.
  bool find_block(std::uintptr_t address, BlockRecord& record) const;
  bool open_page(std::uintptr_t address, bool writable) { return arena_.open_page(address, writable); }

  pthread_mutex_t& mutex() { return mutex_; }

 private:
  /// A block of the platform's allocator with canaries on both sides.
  struct PaddedBlock {
    Slack slack;
    std::uint64_t serial;
    bool tensor;
    const Site* site;
  };

  static constexpr unsigned kFilterBits = 16;
  static std::size_t filter_index(std::uintptr_t address) { return address * 0x9e3779b97f4a7c15 >> (64 - kFilterBits); }

  [[nodiscard]] bool tracing() const;
  void* allocate_padded(const Allocation& allocation, unsigned char fill);
  /// Drops the alignment if the run asks for that, and returns the slack that goes with it.
  std::uint32_t squeeze(Allocation& allocation);
  /// Counts a tensor that has padding, and says whether the run marks it.
  bool takes_mark(const Allocation& allocation);
  void release_guarded(std::uintptr_t address, Family family, const void* caller, Trace trace);
  void check_family(const Slot& slot, Family family, const void* caller) const;
  void check_canary(const Slack& slack, const BlockRecord& block) const;
  void check_canary(const PaddedBlock& padded) const;

  pthread_mutex_t mutex_ = PTHREAD_MUTEX_INITIALIZER;
  FaultHandler on_fault_ = nullptr;
  Arena arena_;
  AddressTable<PaddedBlock> padded_;
  /// How many padded blocks have each index. It spares the platform's own blocks the lock.
  std::array<std::atomic<std::uint32_t>, std::size_t{1} << kFilterBits> padded_filter_{};
  bool whole_program_ = false;
  GuardRun run_;
  GuardStats stats_;
  std::uint64_t run_number_ = 0;
  std::atomic<std::uint64_t> serial_ = 0;
  std::uint64_t first_serial_of_run_ = 0;
  std::atomic<std::uint64_t> live_blocks_ = 0;
  std::uint64_t live_bytes_ = 0;
};

}  // namespace memprobe::guard

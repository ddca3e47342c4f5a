#pragma once

#include <atomic>

#include "in_process/guard/address_table.h"
#include "memprobe/guard.h"

namespace memprobe::guard {

/// Counts the platform's live blocks by the sizes asked for, so that rounding and free lists play no part.
/// Thread-safe.
class Ledger {
 public:
  void begin(std::uint64_t max_live_bytes);
  [[nodiscard]] bool active() const { return active_; }
  void trace(bool on) { tracing_ = on; }

  [[nodiscard]] bool has_room_for(std::size_t size_bytes) const;
  /// False when the ledger itself is out of memory.
  bool add(const void* block, const Allocation& allocation, const char* argument);
  /// Does nothing for a block from before `begin`.
  void remove(const void* block);

  [[nodiscard]] std::int64_t live_bytes() const { return live_bytes_; }
  [[nodiscard]] std::uint64_t overhead_bytes();
  /// `visit` runs under the lock, and must not reach the ledger.
  void for_each(void (*visit)(void* context, const LedgerBlock&), void* context);

  pthread_mutex_t& mutex() { return mutex_; }

 private:
  static constexpr std::size_t kMaxStacks = 16'384;

  const RawStack* intern(const RawStack& stack);

  pthread_mutex_t mutex_ = PTHREAD_MUTEX_INITIALIZER;
  std::atomic<bool> active_ = false;
  std::atomic<bool> tracing_ = false;
  std::atomic<std::int64_t> live_bytes_ = 0;
  std::uint64_t max_live_bytes_ = 0;
  AddressTable<LedgerBlock> blocks_;
  AddressTable<const RawStack*> stacks_by_hash_;
  RawStack* stacks_ = nullptr;
};

}  // namespace memprobe::guard

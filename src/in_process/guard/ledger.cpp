#include "in_process/guard/ledger.h"

#include "common/base/capture_stack.h"

namespace memprobe::guard {

void Ledger::begin(std::uint64_t max_live_bytes) {
  max_live_bytes_ = max_live_bytes;
  active_ = true;
}

bool Ledger::has_room_for(std::size_t size_bytes) const {
  return size_bytes <= max_live_bytes_ && static_cast<std::uint64_t>(live_bytes()) <= max_live_bytes_ - size_bytes;
}

bool Ledger::add(const void* block, const Allocation& allocation, const char* argument) {
  LedgerBlock entry{allocation.size_bytes, address_of(allocation.caller), nullptr, argument, allocation.tensor,
                    address_of(block)};
  if (tracing_) {
    RawStack stack;
    capture_stack(stack);
    entry.stack = intern(stack);
  }
  const Lock lock(mutex_);
  if (!blocks_.insert(address_of(block), entry)) return false;
  live_bytes_ += static_cast<std::int64_t>(entry.size_bytes);
  return true;
}

void Ledger::remove(const void* block) {
  const Lock lock(mutex_);
  const LedgerBlock* entry = blocks_.find(address_of(block));
  if (entry == nullptr) return;
  live_bytes_ -= static_cast<std::int64_t>(entry->size_bytes);
  blocks_.erase(address_of(block));
}

std::uint64_t Ledger::overhead_bytes() {
  const Lock lock(mutex_);
  return blocks_.footprint_bytes();
}

void Ledger::for_each(void (*visit)(void*, const LedgerBlock&), void* context) {
  const Lock lock(mutex_);
  blocks_.for_each([&](std::uintptr_t, const LedgerBlock& block) { visit(context, block); });
}

const RawStack* Ledger::intern(const RawStack& stack) {
  std::uintptr_t hash = 0;
  for (const std::uint64_t frame : stack.frames) hash = (hash ^ (hash >> 29U) ^ frame) * 0xbf58476d1ce4e5b9;
  hash |= 1U;
  const Lock lock(mutex_);
  if (const RawStack* const* known = stacks_by_hash_.find(hash)) return *known;
  if (stacks_ == nullptr) stacks_ = static_cast<RawStack*>(map_pages(kMaxStacks * sizeof(RawStack)));
  if (stacks_ == nullptr || stacks_by_hash_.size() == kMaxStacks) return nullptr;
  RawStack* kept = &stacks_[stacks_by_hash_.size()];
  *kept = stack;
  return stacks_by_hash_.insert(hash, kept) ? kept : nullptr;
}

}  // namespace memprobe::guard

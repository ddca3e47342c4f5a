#include "in_process/guard/guarded_heap.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "common/base/capture_stack.h"

namespace memprobe::guard {
namespace {

constexpr std::size_t kPaddingBytes = 64;
constexpr std::size_t kProgramCanaryBytes = 256;

// Under `ulimit -v`, the arena takes one part in this many.
constexpr unsigned kShareOfWorker = 2;
constexpr unsigned kShareOfProgram = 4;

/// Unwinding costs microseconds a block, so a run that allocates without end stops tracing.
constexpr std::uint64_t kMaxTracedBlocks = 20'000;

/// For a count that is written only under the lock. An atomic addition would cost as much as the rest of a small block.
template <typename Count>
Count add_under_lock(std::atomic<Count>& count, int change) {
  const Count sum = count.load(std::memory_order_relaxed) + static_cast<Count>(change);
  count.store(sum, std::memory_order_relaxed);
  return sum;
}

void count_at(Site* site, int change) {
  if (site == nullptr) return;
  site->live_blocks += static_cast<std::size_t>(change);
  if (site->library_blocks != nullptr) *site->library_blocks += static_cast<std::size_t>(change);
  if (change < 0) site->has_freed = true;
}

}  // namespace

Slack GuardedHeap::PaddedBlock::slack_at(std::uintptr_t address) const {
  return {address - (std::size_t{1} << log2_bytes_before), address, address + size_bytes,
          address + size_bytes + kPaddingBytes, canary};
}

bool GuardedHeap::begin_run(const GuardRun& run) {
  const Lock lock(mutex_);
  run_ = run;
  stats_ = {};
  ++run_number_;
  first_serial_of_run_ = serial_ + 1;
  return arena_.reserve(kShareOfWorker);
}

bool GuardedHeap::begin_program() {
  const Lock lock(mutex_);
  quarantine_ = &rolling_;
  return arena_.reserve(kShareOfProgram);
}

void GuardedHeap::check_live_blocks() {
  if (pthread_mutex_trylock(&mutex_) != 0) return;
  for (const Slot& slot : arena_) {
    if (slot.state == SlotState::live) check_canary(canaries_of(slot), slot.block);
  }
  padded_.for_each([&](std::uintptr_t address, const PaddedBlock& padded) { check_canary(address, padded); });
  pthread_mutex_unlock(&mutex_);
}

GuardStats GuardedHeap::end_run() {
  const Lock lock(mutex_);
  for (const Slot& slot : arena_) {
    if (slot.state != SlotState::live) continue;
    // Thousands of blocks can outlive their runs, so only their nearest canaries are read again and again.
    check_canary(slot.run == run_number_ ? slot.slack : slot.slack.within(kPaddingBytes), slot.block);
    stats_.surviving_squeezed_blocks += slot.block.squeezed_bytes != 0 ? 1 : 0;
  }
  padded_.for_each([&](std::uintptr_t address, const PaddedBlock& padded) { check_canary(address, padded); });
  stats_.reused_slots = per_run_.end_run();
  stats_.surviving_blocks = live_blocks_ + padded_.size();
  return stats_;
}

bool GuardedHeap::tracing() const { return run_.trace && serial_ + 1 - first_serial_of_run_ < kMaxTracedBlocks; }

void* GuardedHeap::allocate(Allocation allocation, const char* name) {
  BlockRecord block{.size_bytes = allocation.size_bytes, .tensor = allocation.tensor};
  if (name != nullptr) std::strncpy(block.name.data(), name, block.name.size() - 1);
  if (name == nullptr && tracing()) capture_stack(block.allocated_at);
  Site* const site = allocation.trace.site;
  if (site != nullptr) block.allocated_at = site->stack;
  block.python_allocated_at = allocation.trace.python_stack;

  const Lock lock(mutex_);
  if (allocation.size_bytes > run_.max_live_bytes - std::min(live_bytes_, run_.max_live_bytes)) return nullptr;
  if (allocation.tensor) allocation.alignment_bytes = run_.tensor_alignment_bytes;
  const unsigned char fill = allocation.zeroed ? 0 : run_.fill;
  const bool over_budget = live_blocks_ >= kMaxLiveBlocks || stats_.guarded_blocks >= kMaxBlocksPerRun;
  const bool padded_only =
      whole_program() ? allocation.canary_only : over_budget && allocation.size_bytes <= kSmallBytes;
  const Placement placement = allocation.placement.value_or(run_.placement);
  Allocation placed = allocation;
  block.squeezed_bytes = allocation.tensor || padded_only ? 0 : squeeze(placed);
  const bool marked = takes_mark(allocation);
  const unsigned char canary = marked ? run_.mark.byte : canary_byte(placement);
  Slot* slot = padded_only ? nullptr : place(placed, placement, fill, canary);
  if (slot == nullptr) return allocate_padded(allocation, fill);

  block.serial = ++serial_;
  block.address = slot->slack.block_begin;
  if (marked) stats_.marked_tensor = block;
  slot->block = block;
  slot->family = allocation.family;
  slot->caller = allocation.caller;
  slot->run = run_number_;
  slot->site = site;
  count_at(site, 1);
  ++stats_.guarded_blocks;
  ++live_blocks_;
  live_bytes_ += block.size_bytes;
  return bytes_at(block.address);
}

void* GuardedHeap::allocate_with_canaries(Allocation& allocation) {
  const Lock lock(mutex_);
  if (allocation.tensor) allocation.alignment_bytes = run_.tensor_alignment_bytes;
  return allocate_padded(allocation, 0);
}

Slack GuardedHeap::canaries_of(const Slot& slot) const {
  return slot.slack.within(whole_program() ? kProgramCanaryBytes : system_page_bytes());
}

Slot* GuardedHeap::place(const Allocation& allocation, Placement placement, unsigned char fill, unsigned char canary) {
  const std::size_t size = allocation.size_bytes;
  if (size > arena_.size_bytes() / 2 || allocation.alignment_bytes > arena_.size_bytes() / 2) return nullptr;
  const std::size_t page = system_page_bytes();
  Slot* slot = quarantine_->open_slot({align_up(size, page), std::max(allocation.alignment_bytes, page)});
  if (slot == nullptr) return nullptr;
  Slack& slack = slot->slack;
  const std::uintptr_t address = placement == Placement::against_previous_page
                                     ? slack.begin
                                     : align_down(slack.end - size, allocation.alignment_bytes);
  slack = {slack.begin, address, address + size, slack.end, canary};
  canaries_of(*slot).paint();
  const bool fills = !whole_program() || allocation.zeroed;
  if (fills && (fill != 0 || !slot->opened_clean)) std::memset(bytes_at(address), fill, size);
  return slot;
}

bool GuardedHeap::takes_mark(const Allocation& allocation) {
  if (!allocation.tensor || allocation.size_bytes % allocation.alignment_bytes == 0) return false;
  const int position = stats_.padded_tensors++;
  return run_.mark.byte != 0 && (run_.mark.tensor < 0 || run_.mark.tensor == position);
}

std::uint32_t GuardedHeap::squeeze(Allocation& allocation) {
  const auto slack = static_cast<std::uint32_t>((0 - allocation.size_bytes) % allocation.alignment_bytes);
  if (slack == 0) return 0;
  const Squeeze needed =
      allocation.alignment_bytes > kMallocAlignment ? Squeeze::aligned_blocks_too : Squeeze::plain_blocks;
  stats_.slack_needs = std::max(stats_.slack_needs, needed);
  if (run_.squeeze < needed) return 0;
  allocation.alignment_bytes = 1;
  return slack;
}

void* GuardedHeap::allocate_padded(const Allocation& allocation, unsigned char fill) {
  if (allocation.size_bytes > PTRDIFF_MAX || allocation.alignment_bytes > PTRDIFF_MAX / 2) return nullptr;
  const std::size_t before = std::bit_ceil(std::max(allocation.alignment_bytes, kPaddingBytes));
  const std::size_t total = before + allocation.size_bytes + kPaddingBytes;
  void* base = platform_allocate(
      {.size_bytes = total, .alignment_bytes = allocation.tensor ? before : allocation.alignment_bytes});
  if (base == nullptr) return nullptr;
  const std::uintptr_t address = address_of(base) + before;
  const PaddedBlock padded{allocation.size_bytes,         add_under_lock(serial_, 1),
                           allocation.trace.site,         allocation.caller,
                           allocation.trace.python_stack, static_cast<std::uint8_t>(std::countr_zero(before)),
                           canary_byte(run_.placement),   allocation.tensor};
  if (!padded_.insert(address, padded)) {
    platform_free(base);
    return nullptr;
  }
  add_under_lock(padded_filter_[filter_index(address)], 1);
  padded.slack_at(address).paint();
  ++stats_.canary_blocks;
  live_bytes_ += allocation.size_bytes;
  if (!whole_program() || allocation.zeroed) std::memset(bytes_at(address), fill, allocation.size_bytes);
  return bytes_at(address);
}

bool GuardedHeap::release(void* block, Family family, const void* caller, Trace trace) {
  const std::uintptr_t address = address_of(block);
  if (arena_.contains(address)) {
    release_guarded(address, family, caller, trace);
    return true;
  }
  if (!may_hold(block)) return false;
  const Lock lock(mutex_);
  const PaddedBlock* padded = padded_.find(address);
  if (padded == nullptr) return false;
  check_canary(address, *padded);
  live_bytes_ -= padded->size_bytes;
  platform_free(bytes_at(padded->slack_at(address).begin));
  padded_.erase(address);
  add_under_lock(padded_filter_[filter_index(address)], -1);
  return true;
}

/// A library with a private C++ runtime turns its `new` and `delete` into malloc and free, so a block that crosses from
/// one library to another may mix those. In a worker this takes the loader's lock, and so it runs outside ours.
void GuardedHeap::check_family(const Slot& slot, Family family, const void* caller) const {
  if (slot.family == family || slot.block.tensor || on_fault_ == nullptr) return;
  const bool both_new = slot.family != Family::malloc && family != Family::malloc;
  if (both_new || library_key_(slot.caller) == library_key_(caller))
    on_fault_(FaultKind::mismatched_free, slot.block.address, slot.block);
}

void GuardedHeap::release_guarded(std::uintptr_t address, Family family, const void* caller, Trace trace) {
  RawStack stack = trace.site != nullptr ? trace.site->stack : RawStack{};
  if (tracing()) capture_stack(stack);
  Slot* slot = arena_.slot_at(address);
  if (slot != nullptr && slot->holds_block_at(address)) check_family(*slot, family, caller);
  const Lock lock(mutex_);
  if (slot == nullptr || !slot->holds_block_at(address)) {
    if (on_fault_ != nullptr)
      on_fault_(FaultKind::invalid_free, address, slot == nullptr ? BlockRecord{} : slot->block);
    return;
  }
  check_canary(canaries_of(*slot), slot->block);
  slot->block.freed = true;
  slot->block.freed_at = stack;
  slot->block.python_freed_at = trace.python_stack;
  count_at(slot->site, -1);
  slot->run = run_number_;
  --live_blocks_;
  live_bytes_ -= slot->block.size_bytes;
  quarantine_->retire(*slot);
}

std::optional<std::size_t> GuardedHeap::size_of(void* block) {
  const std::uintptr_t address = address_of(block);
  if (arena_.contains(address)) {
    const Slot* slot = arena_.slot_at(address);
    return slot != nullptr && slot->holds_block_at(address) ? slot->block.size_bytes : 0;
  }
  if (!may_hold(block)) return std::nullopt;
  const Lock lock(mutex_);
  const PaddedBlock* padded = padded_.find(address);
  return padded == nullptr ? std::nullopt : std::optional(padded->size_bytes);
}

bool GuardedHeap::find_block(std::uintptr_t address, BlockRecord& record) const {
  const Slot* slot = arena_.slot_at(address);
  if (slot == nullptr || slot->block.serial == 0) return false;
  // A block that an earlier run freed explains a pointer into it, but not one that merely lands nearby.
  const bool inside = address - slot->block.address < slot->block.size_bytes;
  if (slot->block.freed && slot->run != run_number_ && !inside) return false;
  record = slot->block;
  return true;
}

bool GuardedHeap::find_guarding_block(std::uintptr_t address, BlockRecord& record) const {
  const Slot* slot = arena_.slot_at(address);
  return slot != nullptr && !(slot->is_open() && slot->pages().holds(address)) && find_block(address, record);
}

bool GuardedHeap::open_page(std::uintptr_t address, bool writable) {
  const PatientLock lock(mutex_);
  Slot* slot = lock ? arena_.slot_at(address) : nullptr;
  return slot != nullptr && quarantine_->allows_step(*slot) && arena_.open_stepped_page(*slot, address, writable);
}

void GuardedHeap::close_stepped_pages() {
  if (const PatientLock lock{mutex_}) arena_.close_stepped_pages();
}

void GuardedHeap::check_canary(const Slack& slack, const BlockRecord& block) const {
  const std::uintptr_t damage = slack.damage();
  if (damage == 0) return;
  slack.paint();
  if (on_fault_ != nullptr) on_fault_(FaultKind::canary, damage, block);
}

void GuardedHeap::check_canary(std::uintptr_t address, const PaddedBlock& padded) const {
  const Slack slack = padded.slack_at(address);
  if (slack.damage() == 0) return;
  BlockRecord block{
      .serial = padded.serial, .address = address, .size_bytes = padded.size_bytes, .tensor = padded.tensor};
  if (whole_program() && padded.caller != nullptr) block.allocated_at = {{address_of(padded.caller) - 1}, 1};
  if (padded.site != nullptr) block.allocated_at = padded.site->stack;
  block.python_allocated_at = padded.python_stack;
  check_canary(slack, block);
}

}  // namespace memprobe::guard

// Under the guard heap, device memory is only counted.

#include "in_process/program/memory/device_tensors.h"

#include <utility>

#include "in_process/guard/address_table.h"
#include "in_process/program/device/hooks.h"
#include "in_process/program/memory/counting.h"
#include "in_process/program/memory/peak.h"
#include "in_process/program/memory/roles.h"
#include "in_process/program/runtime/process.h"
#include "in_process/program/tensors.h"

namespace memprobe::guard {
namespace {

struct UnfinishedTensor {
  const void* block;
  const CountedSite* site;
};

constinit thread_local UnfinishedTensor unfinished_tensor{};
// `history_mutex` guards these.
constinit AddressTable<std::size_t> rounding_by_block;
constinit std::uint64_t own_pinned_bytes = 0;
constinit std::uint64_t own_rounding_bytes = 0;

Space space_of(int gpu) { return static_cast<Space>(std::clamp(gpu + 1, 1, kSpaces - 1)); }

}  // namespace

void on_device_allocation(const void* /*caller*/) { prove_guard_once(); }

void on_cached_device_tensor(const void* block, std::int64_t bytes, DeviceUse use) {
  prove_guard_once();
  program->cached_device_tensors += bytes > 0 ? 1 : 0;
  if (!counts_bytes()) return;
  const Space space = space_of(use.gpu);
  note_reserved_bytes(space, use.reserved_bytes);
  if (bytes > 0) forget_refusal(space);
  if (const CountedSite* site = count_device_tensor(space, block, bytes)) unfinished_tensor = {block, site};
}

void on_device_refusal(std::int64_t bytes, DeviceUse use) {
  note_reserved_bytes(space_of(use.gpu), use.reserved_bytes);
  note_refusal(static_cast<std::size_t>(bytes), space_of(use.gpu));
}

void finish_device_tensor() {
  if (unfinished_tensor.site == nullptr) return;
  const UnfinishedTensor made = std::exchange(unfinished_tensor, {});
  settle_roles();
  look_at_peak(made.block, *made.site);
}

void on_pinned_block(const void* block, std::size_t bytes) {
  if (!finds_peak() || in_allocator) return;
  const std::size_t needed = std::exchange(next_storage_bytes, 0);
  count_foreign_tensor(block, bytes);
  const RecursionGuard guard;
  const Lock lock(history_mutex());
  const std::size_t rounding = needed <= bytes && bytes < 2 * needed ? bytes - needed : 0;
  if (rounding_by_block.insert(address_of(block), rounding)) own_rounding_bytes += rounding;
  if ((own_pinned_bytes += bytes) <= program->pinned_bytes) return;
  program->pinned_bytes = own_pinned_bytes;
  program->pinned_rounding_bytes = own_rounding_bytes;
}

void on_unpinned_block(const void* block) {
  const std::size_t bytes = finds_peak() ? count_freed_foreign_tensor(block) : 0;
  if (bytes == 0) return;
  const RecursionGuard guard;
  const Lock lock(history_mutex());
  own_pinned_bytes -= bytes;
  if (const std::size_t* rounding = rounding_by_block.find(address_of(block))) {
    own_rounding_bytes -= *rounding;
    rounding_by_block.erase(address_of(block));
  }
}

}  // namespace memprobe::guard

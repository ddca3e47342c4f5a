// Under the guard heap, device memory is only counted.

#include "in_process/program/hooks/device_tensors.h"

#include <utility>

#include "in_process/program/counting/device_storages.h"
#include "in_process/program/counting/mapped_bytes.h"
#include "in_process/program/counting/peak/peak.h"
#include "in_process/program/counting/samples.h"
#include "in_process/program/device/hooks.h"
#include "in_process/program/hooks/autograd.h"
#include "in_process/program/hooks/tensors.h"

namespace memprobe::guard {
namespace {

constinit thread_local std::optional<NewBlock> unfinished_tensor;

void note_reserved_bytes(DeviceUse use) {
  std::atomic<std::int64_t>& most = levels.spaces[space_of_device(use.device)].reserved_bytes;
  if (use.reserved_bytes > most) most = use.reserved_bytes;
}

}  // namespace

void on_device_allocation(const void* /*caller*/) { prove_guard_once(); }

void on_cached_device_tensor(const void* block, std::int64_t bytes, DeviceUse use) {
  prove_guard_once();
  program->cached_device_tensors += bytes > 0 && use.is_cuda() ? 1 : 0;
  if (!counts_bytes()) return;
  const Space space = space_of_device(use.device);
  note_reserved_bytes(use);
  if (bytes > 0) forget_refusal(space);
  if (const NewBlock made = count_device_tensor(space, block, bytes); made.address != 0) unfinished_tensor = made;
}

void on_device_refusal(std::int64_t bytes, DeviceUse use) {
  note_reserved_bytes(use);
  note_refusal(static_cast<std::size_t>(bytes), space_of_device(use.device));
}

void finish_device_tensor() {
  const std::optional<NewBlock> made = std::exchange(unfinished_tensor, std::nullopt);
  if (!made) return;
  settle_roles();
  after_new_block(*made);
}

void on_resized_device_storage() { finish_device_tensor(); }

void on_registered_block(const void* block) {
  if (!counts_bytes() || in_allocator) return;
  with_counts([&](Counts& counts) {
    if (Sample* sample = counts.samples.find(address_of(block))) sample->maker = Maker::pinned;
  });
}

/// An old driver maps the block into a reserve, which would count it again.
void on_pinned_block(const void* block, std::size_t bytes) {
  if (!counts_bytes() || in_allocator) return;
  count_unmapped(
      {align_down(address_of(block), system_page_bytes()), align_up(address_of(block) + bytes, system_page_bytes())});
  const std::size_t needed = std::exchange(next_storage_bytes, 0);
  const ForeignTensor tensor{bytes, needed <= bytes && bytes < 2 * needed ? bytes - needed : 0};
  count_foreign_tensor(block, tensor, false);
  on_registered_block(block);
  with_counts([&](Counts& counts) {
    counts.pinned = {counts.pinned.bytes + bytes, counts.pinned.rounding_bytes + tensor.rounding_bytes};
    if (counts.pinned.bytes <= program->pinned_bytes) return;
    program->pinned_bytes = counts.pinned.bytes;
    program->pinned_rounding_bytes = counts.pinned.rounding_bytes;
  });
}

void on_unpinned_block(const void* block) {
  const ForeignTensor tensor = counts_bytes() ? count_freed_foreign_tensor(block) : ForeignTensor{};
  if (tensor.bytes == 0) return;
  with_counts([&](Counts& counts) {
    counts.pinned = {counts.pinned.bytes - tensor.bytes, counts.pinned.rounding_bytes - tensor.rounding_bytes};
  });
}

}  // namespace memprobe::guard

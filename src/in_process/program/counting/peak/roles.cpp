#include "in_process/program/counting/peak/roles.h"

#include "in_process/program/counting/mapping_table.h"
#include "in_process/program/counting/peak/peak.h"
#include "in_process/program/counting/samples.h"
#include "in_process/program/python/stacks.h"

namespace memprobe::guard {
namespace {

/// A tensor's block, with what it stands for in its role.
struct CountedTensor {
  LiveBlock& block;
  std::int64_t bytes;
  std::int64_t blocks;

  void set_role(Counts& counts, Role role) const {
    count_in_role(counts, block, block.role, -bytes, -blocks);
    count_in_role(counts, block, block.role = role, bytes, blocks);
  }
};

template <typename Work>
void with_tensor(std::uintptr_t block, Work work) {
  if (block == 0 || in_allocator || !(may_be_sampled(block) || levels.may_have_mapped_tensors.load(kRelaxed))) return;
  with_counts([&](Counts& counts) {
    if (Sample* sample = tensor_sample(counts, block))
      return work(counts, CountedTensor{*sample, sample->bytes, sample->blocks()});
    for (Mapped& one : mapped_within(counts, {block, block + 1})) {
      if (one.block.role != Role::other && one.block.site != kNoSite)
        work(counts, CountedTensor{one.block, one.use.touched, 1});
    }
  });
}

/// A page goes to the storage that has its last byte.
void give_role_in_mapping(Counts& counts, AddressRange storage, Role role, bool was_so_before) {
  const std::span<Mapped> around = mapped_within(counts, {storage.begin, storage.begin + 1});
  if (around.empty() || around[0].block.site == kNoSite || around[0].block.maker == Maker::python_pool ||
      role >= around[0].block.role)
    return;
  const std::size_t page_bytes = system_page_bytes();
  const bool is_last = align_up(storage.end, page_bytes) >= around[0].pages().end;
  Mapped* own = set_apart(counts, {align_down(storage.begin, page_bytes),
                                   is_last ? around[0].pages().end : align_down(storage.end, page_bytes)});
  if (own == nullptr) return;
  if (was_so_before) change_role_at_peak(counts, own->block, role, own->use.touched, 1);
  CountedTensor{own->block, own->use.touched, 1}.set_role(counts, role);
}

}  // namespace

/// FSDP gathers its weights into storage that it resizes, and DDP makes its buckets in C++.
Role role_at(std::uint32_t python_stack) {
  struct Place {
    std::string_view file;
    std::string_view function;
    int most_calls_below;
    Role role;
  };
  static constexpr auto kPlaces = std::to_array<Place>({
      {"/_fsdp_param.py", "alloc_storage", 0, Role::parameters},
      {"/_fsdp_param.py", "init_all_gather_outputs", 1, Role::parameters},
      {"/_fsdp_collectives.py", "foreach_all_gather", 3, Role::parameters},
      {"/_fsdp_collectives.py", "foreach_reduce", 3, Role::gradients},
      {"/torch/distributed/utils.py", "_alloc_storage", 1, Role::parameters},
      {"/torch/nn/parallel/distributed.py", "_ddp_init_helper", 0, Role::gradients},
      {"/torch/nn/parallel/distributed.py", "_pre_forward", 0, Role::gradients},
  });
  for (int depth = 0; python_stack != 0 && depth <= 3; ++depth, python_stack = caller_of(python_stack)) {
    const PythonFrame& frame = innermost_frame(python_stack);
    for (const Place& place : kPlaces) {
      if (depth <= place.most_calls_below && frame.function == place.function && frame.file.ends_with(place.file))
        return place.role;
    }
  }
  return Role::tensors;
}

std::optional<Role> role_of(std::uintptr_t block) {
  std::optional<Role> role;
  with_tensor(block, [&](Counts&, const CountedTensor& tensor) { role = tensor.block.role; });
  return role;
}

void give_role(AddressRange storage, Role role) {
  if (storage.begin == 0 || in_allocator) return;
  const OwnWork own_work;
  with_counts([&](Counts& counts) { give_role(counts, storage, role); });
}

/// A parameter and an optimizer's state are made for that purpose. A gradient is one only from now on.
void give_role(Counts& counts, AddressRange storage, Role role) {
  const bool was_so_before = role != Role::gradients;
  Sample* sample = tensor_sample(counts, storage.begin);
  if (sample == nullptr) return give_role_in_mapping(counts, storage, role, was_so_before);
  if (role >= sample->role) return;
  if (was_so_before && sample->peak_number < levels.spaces[sample->space].peak_number)
    change_role_at_peak(counts, *sample, role, sample->bytes, sample->blocks());
  CountedTensor{*sample, sample->bytes, sample->blocks()}.set_role(counts, role);
  // The supervisor looks only now and then. A site that has made nothing but state, apart from the block that it is
  // making, goes on doing so.
  const RoleBytes& held = counts.sites_at_peak[sample->site].now.blocks;
  if (role == Role::optimizer && sample->part == 0 && held.total() <= held.of(role) + 1)
    counts.all_sites[sample->site].role = role;
}

void count_saved(std::uintptr_t block, bool (*is_slice)(const void*, std::uint64_t), const void* tensor) {
  with_tensor(block, [&](Counts& counts, const CountedTensor& saved) {
    if (saved.block.times_saved < INT16_MAX) ++saved.block.times_saved;
    if (saved.block.role == Role::tensors && !is_slice(tensor, saved.block.size))
      saved.set_role(counts, Role::activations);
  });
}

void count_released(std::uintptr_t block) {
  with_tensor(block, [](Counts& counts, const CountedTensor& saved) {
    if (saved.block.times_saved > 0) --saved.block.times_saved;
    if (saved.block.role == Role::activations && saved.block.times_saved == 0) saved.set_role(counts, Role::tensors);
  });
}

void count_used_by_backward(std::uintptr_t block) {
  with_tensor(block, [](Counts& counts, const CountedTensor& used) {
    note_graph_fate(counts, used.block.site, GraphFate::ran);
  });
}

}  // namespace memprobe::guard

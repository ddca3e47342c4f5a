#include "in_process/program/counting/peak/roles.h"

#include "in_process/program/counting/mapped_bytes.h"
#include "in_process/program/counting/peak/peak.h"
#include "in_process/program/counting/samples.h"

namespace memprobe::guard {
namespace {

template <typename Work>
void with_tensor_sample(std::uintptr_t block, Work work) {
  if (block == 0 || !may_be_sampled(block) || in_allocator) return;
  with_counts([&](Counts& counts) {
    if (Sample* sample = tensor_sample(counts, block)) work(counts, *sample);
  });
}

void set_role(Counts& counts, LiveBlock& block, Role role, std::int64_t bytes, std::int64_t blocks) {
  count_in_role(counts, block.site, block.role, -bytes, -blocks);
  count_in_role(counts, block.site, block.role = role, bytes, blocks);
}

}  // namespace

std::optional<Role> role_of(std::uintptr_t block) {
  std::optional<Role> role;
  with_tensor_sample(block, [&](Counts&, const Sample& sample) { role = sample.role; });
  return role;
}

void give_role(std::uintptr_t block, Role role) {
  if (block != 0 && !in_allocator) with_counts([&](Counts& counts) { give_role(counts, block, role); });
}

/// A parameter and an optimizer's state are made for that purpose. A gradient is one only from now on.
void give_role(Counts& counts, std::uintptr_t block, Role role) {
  const bool was_so_before = role != Role::gradients;
  for (Mapped& one : was_so_before ? mapped_within(counts, {block, block + 1}) : std::span<Mapped>()) {
    if (one.block.role != Role::tensors || one.block.site == kNoSite) continue;
    change_role_at_peak(counts, one.block, role, one.touched, 1);
    set_role(counts, one.block, role, one.touched, 1);
  }
  Sample* sample = tensor_sample(counts, block);
  if (sample == nullptr || role >= sample->role) return;
  if (was_so_before && sample->peak_number < levels.spaces[sample->space].peak_number)
    change_role_at_peak(counts, *sample, role, sample->bytes, sample->blocks());
  set_role(counts, *sample, role, sample->bytes, sample->blocks());
  // The supervisor looks only now and then. A site that has made nothing but state, apart from the block that it is
  // making, goes on doing so.
  const RoleBytes& held = counts.sites_at_peak[sample->site].now.blocks;
  if (role == Role::optimizer && held.total() <= held.of(role) + 1) counts.all_sites[sample->site].makes_state = true;
}

void count_saved(std::uintptr_t block, int times) {
  with_tensor_sample(block, [&](Counts& counts, Sample& sample) {
    sample.times_saved = static_cast<std::int16_t>(std::clamp(sample.times_saved + times, 0, int{INT16_MAX}));
    if (sample.role >= Role::activations)
      set_role(counts, sample, sample.times_saved != 0 ? Role::activations : Role::tensors, sample.bytes,
               sample.blocks());
  });
}

void count_used_by_backward(std::uintptr_t block) {
  with_tensor_sample(
      block, [](Counts& counts, const Sample& sample) { note_graph_fate(counts, sample.site, GraphFate::ran); });
}

}  // namespace memprobe::guard

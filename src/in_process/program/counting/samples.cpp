#include "in_process/program/counting/samples.h"

#include "in_process/program/counting/device_storages.h"
#include "in_process/program/counting/growth/activity.h"
#include "in_process/program/counting/levels.h"
#include "in_process/program/counting/peak/layers.h"
#include "in_process/program/counting/peak/peak.h"
#include "in_process/program/counting/peak/resident_moments.h"
#include "in_process/program/counting/test_memory.h"
#include "in_process/program/python/interpreter.h"
#include "in_process/program/runtime/libraries.h"

namespace memprobe::guard {
namespace {

/// Samples get half as frequent each time that this many more are alive, so a large heap needs no large table.
constexpr std::size_t kSamplesPerHalving = 16'384;
/// PyTorch allocates as it frees a tensor on a GPU. That is no progress, or the freeing at a run's end would be work.
constexpr unsigned kAllocationsPerDeviceFree = 8;

std::atomic<std::uint16_t>& filter_cell(std::uintptr_t block) {
  return levels.sample_filter[block * 0x9e3779b97f4a7c15 >> (64 - kSampleFilterBits)];
}

void drop_sample(Counts& counts, std::uintptr_t block) {
  const Sample* sample = counts.samples.find(block);
  if (sample == nullptr) return;
  count_at_site(counts, *sample, -sample->bytes, -sample->blocks());
  if (sample->role == Role::activations && !python_has_ended())
    note_graph_fate(counts, sample->site, GraphFate::dropped);
  counts.samples.erase(block);
  --filter_cell(block);
}

Maker maker_of(const SiteKey& key, const void* caller) {
  if (is_backward_pass(key.python_stack)) return Maker::backward_pass;
  const LibraryRole role = caller != nullptr ? library_of(caller).role : LibraryRole::interpreter;
  return role == LibraryRole::interpreter || role == LibraryRole::numpy ? Maker::objects : Maker::native;
}

/// Gives the block its site.
[[gnu::noinline]] void take_sample(NewBlock& block, std::uint64_t stands_for) {
  const OwnWork own_work;
  const TestTag tag = counts_tests() ? tag_for_test(block.kind, &library_of(block.caller)) : TestTag();
  if (counts_tests() && tag.share == TestShare::none && !proving) return;
  const SiteKey key = current_site_key(block.kind, stacks_for(block.size), block.space);
  const Layer layer = finds_peak() && block.kind != BlockKind::block ? running_layer(key.python_stack) : Layer();
  Sample sample{{.address = block.address,
                 .size = block.size,
                 .bytes = static_cast<std::int64_t>(stands_for),
                 .python_stack = key.python_stack,
                 .tag = tag,
                 .fork_depth = levels.fork_depth,
                 .kind = block.kind,
                 .role = block.kind == BlockKind::block ? Role::other : Role::tensors,
                 .maker = maker_of(key, block.caller),
                 .space = block.space},
                levels.spaces[block.space].peak_number.load(kRelaxed)};
  with_counts([&](Counts& counts) {
    drop_sample(counts, block.address);  // if its free went unseen
    sample.made_at = counts.progress_ever();
    sample.site = number_of_site(counts, key);
    if (sample.site == kNoSite) return;
    CountedSite& site = counts.all_sites[sample.site];
    if (block.kind != BlockKind::block) sample.role = site.role;
    sample.part = number_of_part(counts, sample.site, layer);
    if (!counts.samples.insert(block.address, sample)) return;
    counts.tables.samples = {address_of(counts.samples.cells()), counts.samples.capacity(),
                             sizeof(std::uintptr_t) + sizeof sample};
    site.block_bytes = static_cast<std::int64_t>(block.size);
    site.is_sampled = site.is_sampled || stands_for > block.size;
    count_at_site(counts, sample, sample.bytes, sample.blocks());
    if (finds_peak()) note_allocating_stack(key.python_stack);
    if (finds_peak() && block.kind != BlockKind::block) note_shape(counts, sample);
    ++filter_cell(block.address);
    levels.sample_doublings.store(static_cast<unsigned>(counts.samples.size() / kSamplesPerHalving), kRelaxed);
    block.site = sample.site;
  });
}

/// Counts an allocation as progress, and gives it a site with a chance that grows with its size.
void maybe_sample(NewBlock& block) {
  const bool at_work = proving || count_progress(block.kind, block.size);
  // A large block from an import may be filled later.
  const std::uint64_t one_in = proving || (block.size >= kLargeBlockBytes && under_test)
                                   ? 1
                                   : kSampleBytes << levels.sample_doublings.load(kRelaxed);
  if ((at_work || one_in == 1) && random_below(one_in) < block.size) take_sample(block, std::max(block.size, one_in));
}

void count_block(NewBlock block, std::size_t usable_bytes) {
  if (!in_allocator) maybe_sample(block);
  change_live_bytes(static_cast<std::int64_t>(usable_bytes));
  after_new_block(block);
}

void forget_if_sampled(std::uintptr_t block) {
  if (!may_be_sampled(block) || in_allocator) return;
  const SavedErrno saved_errno;
  with_counts([&](Counts& counts) { drop_sample(counts, block); });
}

void count_freed_bytes(const void* block, std::size_t bytes) {
  const bool ends_peak =
      live_bytes_in(kHostSpace) - static_cast<std::int64_t>(bytes) < levels.end_of_new_peak.load(kRelaxed);
  if ((ends_peak || bytes >= kLargeBlockBytes) && !in_allocator && finds_peak()) {
    const OwnWork own_work;
    if (ends_peak) levels.end_of_new_peak = 0;
    before_fall(ends_peak);
  }
  change_live_bytes(-static_cast<std::int64_t>(bytes));
  if (bytes >= kSampleBytes) publish_live_bytes();
  forget_if_sampled(address_of(block));
}

std::optional<BlockKind> kind_of_sample(const void* block) {
  std::optional<BlockKind> kind;
  with_counts([&](Counts& counts) {
    if (const Sample* sample = counts.samples.find(address_of(block))) kind = sample->kind;
  });
  return kind;
}

}  // namespace

void count_allocated(void* block, const void* caller, bool was_moved) {
  const std::size_t tensor_bytes = in_allocator ? 0 : std::exchange(this_thread.making_tensor, 0);
  if (block == nullptr) return;
  const std::size_t bytes = platform_usable_size(block);
  // LibTorch's own allocator has failed, and this block is for the message.
  const bool was_refused = bytes < tensor_bytes && levels.libtorch_has_own_allocator && errno == ENOMEM;
  if (was_refused) note_refusal(tensor_bytes);
  if (tensor_bytes == 0 || was_refused)
    return count_block({.address = address_of(block), .size = bytes, .caller = caller, .may_wait = !was_moved}, bytes);
  this_thread.last_tensor = {address_of(block), address_of(block) + bytes};
  count_block({address_of(block), std::min(tensor_bytes, bytes), BlockKind::tensor}, bytes);
}

void count_freed(void* block) {
  count_freed_storage(address_of(block));
  const std::size_t bytes = platform_usable_size(block);
  // A block of glibc's heap has one word of header, and one that it has mapped has two.
  if (bytes >= kAdvisedMmapThresholdBytes && bytes % (2 * sizeof bytes) != 0 && under_test)
    program->freed_heap_bytes.fetch_add(bytes, kRelaxed);
  count_freed_bytes(block, bytes);
}

void* allocate_counted_tensor(void* (*allocate)(std::size_t), std::size_t size_bytes) {
  this_thread.last_tensor = {};
  this_thread.making_tensor = size_bytes;
  void* block = allocate(size_bytes);
  this_thread.making_tensor = 0;
  if (block != nullptr) forget_refusal(kHostSpace);
  if (block == nullptr || in_allocator || this_thread.last_tensor.holds(address_of(block))) return block;
  levels.libtorch_has_own_allocator = true;
  count_foreign_tensor(block, {size_bytes}, true);
  return block;
}

void count_foreign_tensor(const void* block, ForeignTensor tensor, bool may_wait) {
  bool is_known = false;
  with_counts([&](Counts& counts) { is_known = counts.foreign_tensors.insert(address_of(block), tensor); });
  if (is_known)
    count_block({.address = address_of(block), .size = tensor.bytes, .kind = BlockKind::tensor, .may_wait = may_wait},
                tensor.bytes);
}

ForeignTensor count_freed_foreign_tensor(const void* block) {
  ForeignTensor tensor{};
  if (in_allocator || block == nullptr) return tensor;
  with_counts([&](Counts& counts) {
    const ForeignTensor* known = counts.foreign_tensors.find(address_of(block));
    if (known == nullptr) return;
    tensor = *known;
    counts.foreign_tensors.erase(address_of(block));
  });
  if (tensor.bytes != 0) count_freed_bytes(block, tensor.bytes);
  return tensor;
}

NewBlock count_device_tensor(Space space, const void* block, std::int64_t bytes) {
  NewBlock made{address_of(block), static_cast<std::uint64_t>(bytes), BlockKind::device_tensor, space};
  if (bytes >= 0 && !in_allocator) maybe_sample(made);
  change_device_bytes(space, bytes);
  if (bytes >= 0) return made;
  this_thread.uncounted = kAllocationsPerDeviceFree;
  forget_if_sampled(address_of(block));
  return {};
}

Sample* tensor_sample(Counts& counts, std::uintptr_t block) {
  Sample* sample = block != 0 ? counts.samples.find(block) : nullptr;
  return sample != nullptr && sample->kind != BlockKind::block ? sample : nullptr;
}

bool may_be_sampled(std::uintptr_t block) { return filter_cell(block).load(kRelaxed) != 0; }

const char* prove_counting(const BlockSource& source, BlockKind kind) {
  void* block = source.allocate(source.context, kSampleBytes);
  if (block == nullptr) return "it could get no block";
  const bool counted = kind_of_sample(block) == kind;
  source.release(source.context, block);
  if (!counted) return "it did not count a block";
  return kind_of_sample(block) ? "it did not see a block being freed" : nullptr;
}

}  // namespace memprobe::guard

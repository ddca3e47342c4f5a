#include "in_process/program/memory/counting.h"

#include <bit>
#include <cerrno>
#include <utility>

#include "in_process/guard/address_table.h"
#include "in_process/program/faults/blocks.h"
#include "in_process/program/holders/walks.h"
#include "in_process/program/memory/activity.h"
#include "in_process/program/memory/idleness.h"
#include "in_process/program/memory/mapped_bytes.h"
#include "in_process/program/memory/peak.h"
#include "in_process/program/memory/resident.h"
#include "in_process/program/memory/roles.h"
#include "in_process/program/memory/steps.h"
#include "in_process/program/pytest/test_memory.h"
#include "in_process/program/runtime/process.h"
#include "in_process/program/runtime/python.h"
#include "in_process/program/runtime/python_stacks.h"
#include "in_process/program/runtime/sites.h"

namespace memprobe::guard {
namespace {

/// Samples get half as frequent each time that this many more are alive, so a large heap needs no large table.
constexpr std::size_t kSamplesPerHalving = 16'384;
/// In start-up code, a thread looks at its stack ever more rarely, down to once in this many allocations.
constexpr std::uint64_t kLongestPause = 1024;
/// Within one long call from Python, such as TorchScript's first, only the native stack tells whether work repeats.
constexpr std::uint64_t kTicksOfLongCall = 4;
/// PyTorch allocates as it frees a tensor on a GPU. That is no progress, or the freeing at a run's end would be work.
constexpr unsigned kAllocationsPerDeviceFree = 8;
constexpr unsigned kSampleFilterBits = 18;
constexpr std::size_t kLargeBlockBytes = std::size_t{1} << 20U;
/// Asking the kernel about a sample costs a system call.
constexpr std::size_t kMostSamplesLookedAt = 1024;

struct Sample {
  CountedSite* site;
  std::int64_t bytes;  ///< that it stands for
  std::size_t own_bytes;
  std::uint32_t made_at_depth;
  BlockKind kind;
  Role role;
  std::int16_t times_saved;
  // As it was made.
  std::uint64_t peak_number;
  std::uint64_t progress;
  TestTag tag;

  [[nodiscard]] std::int64_t blocks() const {
    return bytes / std::max<std::int64_t>(static_cast<std::int64_t>(own_bytes), 1);
  }
};

struct ThreadProgress {
  std::uint64_t random;
  std::int64_t until_tick;
  std::uint64_t pause;
  unsigned uncounted;  ///< of the next allocations
  bool should_look;    ///< at the pages, once the block that malloc has just made is known
  Activity activity;
  std::uint32_t python_stack;   ///< at the last tick
  std::uint64_t ticks_in_call;  ///< since that changed
};

constinit std::atomic<bool> history_began = false;
constinit std::atomic<std::uint64_t> sample_bytes = kSampleBytes;
constinit AddressTable<Sample> samples;
/// How many samples have each index. It spares nearly every free the lock.
constinit std::array<std::atomic<std::uint16_t>, std::size_t{1} << kSampleFilterBits> sample_filter{};
constinit thread_local ThreadProgress own_progress{};
/// The sizes of the tensors that did not come from malloc.
constinit AddressTable<std::size_t> own_tensors;
/// The size that was asked for, if this thread's next block is a tensor. Counting that clears it, as LibTorch may
/// throw.
constinit thread_local std::size_t making_tensor = 0;
constinit thread_local AddressRange last_tensor;
constinit thread_local Space making_in = kHostSpace;

std::atomic<std::uint16_t>& filter_cell(const void* block) {
  return sample_filter[address_of(block) * 0x9e3779b97f4a7c15 >> (64 - kSampleFilterBits)];
}

/// A fixed stride would meet the same allocation of a loop each time.
std::uint64_t random_below(std::uint64_t power_of_two) {
  own_progress.random = own_progress.random * 6364136223846793005 + 1442695040888963407;
  return (own_progress.random >> 24U) & (power_of_two - 1);
}

/// Says whether it is time to look at the pages.
bool tick(bool tensor) {
  const bool has_stack = python_thread() != nullptr;
  ThreadProgress& own = own_progress;
  const bool is_native = !has_stack || (own.pause == 0 && own.ticks_in_call >= kTicksOfLongCall);
  const std::uint64_t native_work = is_native ? address_of(&current_site(nullptr)) : 0;
  const std::uint32_t python_stack = current_python_stack();
  const Lock lock(history_mutex());
  own.activity = python_has_ended() ? Activity::once : activity_in(python_stack);
  if (own.activity > Activity::in_constructor) {
    own.pause = std::clamp<std::uint64_t>(2 * own.pause, kProgressPerTensor, kLongestPause);
    own.until_tick = static_cast<std::int64_t>(own.pause);
    return false;
  }
  own.pause = 0;
  own.ticks_in_call = std::exchange(own.python_stack, python_stack) == python_stack ? own.ticks_in_call + 1 : 0;
  const std::uint64_t work =
      mix(mix(0, python_stack), !has_stack || own.ticks_in_call > kTicksOfLongCall ? native_work : 0);
  if (tensor && own.activity == Activity::working) forget_finished_constructor();
  const bool counts = history_began && (tensor || !is_waiting_for_work());
  bool should_look = false;
  while (own.until_tick <= 0) {
    should_look = (counts && add_progress(work, own.activity == Activity::in_constructor)) || should_look;
    own.until_tick += static_cast<std::int64_t>(random_below(2 * progress_per_tick()) + 1);
  }
  return should_look;
}

/// The caller holds the lock.
void drop_sample(const void* block) {
  const Sample* sample = samples.find(address_of(block));
  if (sample == nullptr) return;
  change_held_bytes(sample->site, -sample->bytes);
  count_for_test(sample->tag, -sample->bytes);
  count_in_role(sample->site, sample->role, -sample->bytes, -sample->blocks());
  if (sample->role == Role::activations && !python_has_ended()) note_graph_fate(sample->site, GraphFate::dropped);
  samples.erase(address_of(block));
  --filter_cell(block);
}

const CountedSite* take_sample(const void* block, std::uint64_t own_bytes, std::uint64_t bytes, BlockKind kind,
                               const void* caller) {
  const SavedErrno saved_errno;
  const RecursionGuard guard;
  const TestTag tag = counts_tests() ? tag_for_test(kind, &library_of(caller)) : TestTag();
  if (counts_tests() && tag.share == TestShare::none && !proving) return nullptr;
  Sample sample{current_counted_site(kind, own_bytes),
                static_cast<std::int64_t>(bytes),
                own_bytes,
                fork_depth,
                kind,
                kind == BlockKind::block ? Role::other : Role::tensors,
                0,
                peak_number(making_in)};
  const Lock lock(history_mutex());
  sample.progress = progress_ever();
  sample.tag = tag;
  drop_sample(block);  // if its free went unseen
  if (!samples.insert(address_of(block), sample)) return nullptr;
  if (sample.site != nullptr) sample.site->block_bytes = static_cast<std::int64_t>(own_bytes);
  change_held_bytes(sample.site, sample.bytes);
  count_for_test(tag, sample.bytes);
  if (finds_peak() && sample.site != nullptr) {
    count_in_role(sample.site, sample.role, sample.bytes, sample.blocks());
    note_allocating_stack(sample.site->python_stack);
    if (kind != BlockKind::block) note_shape(sample.site, take_tensor_shape(), static_cast<std::int64_t>(own_bytes));
  }
  ++filter_cell(block);
  sample_bytes = kSampleBytes << (samples.size() / kSamplesPerHalving);
  return sample.site;
}

/// Counts an allocation as progress, and gives it a site with a chance that grows with its size; else null.
const CountedSite* maybe_sample(const void* block, std::uint64_t bytes, BlockKind kind, const void* caller = nullptr) {
  if (in_allocator) return nullptr;
  const bool at_work = proving || count_progress(kind, bytes);
  // A large block from an import may be filled later.
  const std::uint64_t one_in =
      proving || (under_test && bytes >= kLargeBlockBytes) ? 1 : sample_bytes.load(std::memory_order_relaxed);
  if ((!at_work && one_in != 1) || random_below(one_in) >= bytes) return nullptr;
  return take_sample(block, bytes, std::max(bytes, one_in), kind, caller);
}

void count_block(const void* block, std::size_t bytes, std::size_t wanted_bytes, BlockKind kind,
                 const void* caller = nullptr) {
  const CountedSite* site = maybe_sample(block, wanted_bytes, kind, caller);
  change_live_bytes(static_cast<std::int64_t>(bytes));
  if (site != nullptr || kind == BlockKind::tensor) look_at_rise_of_test(block, kind == BlockKind::tensor);
  if (site != nullptr) publish_live_bytes();
  if (site != nullptr) look_at_peak(block, *site);
  if (in_allocator || !std::exchange(own_progress.should_look, false)) return;
  walk_if_sites_grew(block);
  const SavedErrno saved_errno;
  const RecursionGuard guard;
  look_at_pages();
}

/// `work` gets the sample of a tensor, if the block has one.
template <typename Work>
void with_tensor_sample(const void* block, Work work) {
  if (block == nullptr || !may_be_sampled(block)) return;
  const RecursionGuard guard;
  const Lock lock(history_mutex());
  if (Sample* sample = samples.find(address_of(block)); sample != nullptr && sample->kind != BlockKind::block)
    work(*sample);
}

void set_role(Sample& sample, Role role) {
  count_in_role(sample.site, sample.role, -sample.bytes, -sample.blocks());
  count_in_role(sample.site, sample.role = role, sample.bytes, sample.blocks());
}

/// Visits all large samples and some of the others, with the bytes that each then stands for.
template <typename Visit>
void look_at_samples(Visit visit) {
  const std::size_t one_in = std::bit_ceil(samples.size() / kMostSamplesLookedAt + 1);
  samples.for_each([&](std::uintptr_t block, const Sample& sample) {
    if (sample.own_bytes >= kLargeBlockBytes) return visit(block, sample, sample.bytes);
    if (mix(0, block) % one_in == 0) visit(block, sample, sample.bytes * static_cast<std::int64_t>(one_in));
  });
}

void count_freed_bytes(std::size_t bytes) {
  if (bytes >= kLargeBlockBytes) recount_for_peak();
  change_live_bytes(-static_cast<std::int64_t>(bytes));
  if (bytes >= kSampleBytes) publish_live_bytes();
}

void forget_if_sampled(const void* block) {
  if (in_allocator || !may_be_sampled(block)) return;
  const RecursionGuard guard;
  const Lock lock(history_mutex());
  drop_sample(block);
}

std::optional<BlockKind> kind_of_sample(const void* block) {
  const Lock lock(history_mutex());
  const Sample* sample = samples.find(address_of(block));
  return sample == nullptr || sample->site == nullptr ? std::nullopt : std::optional(sample->site->kind);
}

}  // namespace

bool count_progress(BlockKind kind, std::uint64_t bytes) {
  if (counts_tests()) return runs_tests();
  const bool tensor = kind == BlockKind::tensor || kind == BlockKind::device_tensor;
  // What a program loads before it imports torch is part of its peak too.
  if (!history_began.load(std::memory_order_relaxed) && !(finds_peak() && python_thread() != nullptr)) return false;
  ThreadProgress& own = own_progress;
  own.uncounted = tensor ? 0 : own.uncounted;
  if (own.uncounted != 0) {
    --own.uncounted;
    return own.activity != Activity::once;
  }
  if ((kind != BlockKind::block || bytes >= kLargeBlockBytes) && own.pause != 0)
    own.until_tick = 0;  // the work may have begun
  own.until_tick -= tensor && own.pause == 0 ? std::int64_t{kProgressPerTensor} : 1;
  if (own.until_tick <= 0) {
    const SavedErrno saved_errno;
    const RecursionGuard guard;
    own.should_look = tick(tensor) || own.should_look;
  }
  if (tensor && own.pause == 0 && settings->options.leaks) note_tensor_of_step(bytes);
  return own.activity != Activity::once;
}

CountedSite* current_counted_site(BlockKind kind, std::uint64_t bytes) {
  if (counts_tests()) return find_counted_site(kind, stacks_for_test(bytes));
  return find_counted_site(
      kind, own_progress.activity == Activity::compiling ? SiteStacks::both_if_room : SiteStacks::both, making_in);
}

void count_allocated(void* block, const void* caller) {
  const std::size_t tensor_bytes = in_allocator ? 0 : std::exchange(making_tensor, 0);
  if (block == nullptr) return;
  const std::size_t bytes = platform_usable_size(block);
  // LibTorch's own allocator has failed, and this block is for the message.
  const bool was_refused = bytes < tensor_bytes && libtorch_has_own_allocator && errno == ENOMEM;
  if (was_refused) note_refusal(tensor_bytes);
  if (tensor_bytes == 0 || was_refused) return count_block(block, bytes, bytes, BlockKind::block, caller);
  last_tensor = {address_of(block), address_of(block) + bytes};
  count_block(block, bytes, std::min(tensor_bytes, bytes), BlockKind::tensor);
}

void count_freed(void* block) {
  count_freed_bytes(platform_usable_size(block));
  forget_if_sampled(block);
}

void* allocate_counted_tensor(void* (*allocate)(std::size_t), std::size_t size_bytes) {
  settle_roles();
  last_tensor = {};
  making_tensor = size_bytes;
  void* block = allocate(size_bytes);
  making_tensor = 0;
  if (block != nullptr) forget_refusal(kHostSpace);
  if (block == nullptr || in_allocator || last_tensor.holds(address_of(block))) return block;
  libtorch_has_own_allocator = true;
  count_foreign_tensor(block, size_bytes);
  return block;
}

void count_freed_tensor(void* block) {
  settle_roles();
  if (libtorch_has_own_allocator) count_freed_foreign_tensor(block);
}

void count_foreign_tensor(const void* block, std::size_t bytes) {
  {
    const RecursionGuard guard;
    const Lock lock(history_mutex());
    if (!own_tensors.insert(address_of(block), bytes)) return;
  }
  count_block(block, bytes, bytes, BlockKind::tensor);
}

std::size_t count_freed_foreign_tensor(const void* block) {
  if (in_allocator || block == nullptr) return 0;
  std::size_t bytes = 0;
  {
    const RecursionGuard guard;
    const Lock lock(history_mutex());
    const std::size_t* known = own_tensors.find(address_of(block));
    if (known == nullptr) return 0;
    bytes = *known;
    own_tensors.erase(address_of(block));
  }
  count_freed_bytes(bytes);
  forget_if_sampled(block);
  return bytes;
}

void look_at_peak(const void* block, const CountedSite& site) {
  if (own_progress.activity != Activity::once) walk_if_peak_rose(block, site);
  tell_peak_if_due(site);
}

std::optional<Role> role_of(const void* block) {
  std::optional<Role> role;
  with_tensor_sample(block, [&](const Sample& sample) { role = sample.role; });
  return role;
}

/// A parameter and an optimizer's state are made for that purpose. A gradient is one only from now on.
void give_role(const void* block, Role role) {
  if (role != Role::gradients) give_mapping_role(block, role);
  with_tensor_sample(block, [&](Sample& sample) {
    if (role >= sample.role) return;
    if (role != Role::gradients && sample.site != nullptr && sample.peak_number < peak_number(sample.site->space))
      change_role_at_peak(sample.site, sample.role, role, sample.bytes, sample.blocks());
    set_role(sample, role);
  });
}

void count_saved(const void* block, int times) {
  with_tensor_sample(block, [&](Sample& sample) {
    sample.times_saved = static_cast<std::int16_t>(std::clamp(sample.times_saved + times, 0, int{INT16_MAX}));
    if (sample.role >= Role::activations) set_role(sample, sample.times_saved != 0 ? Role::activations : Role::tensors);
  });
}

void count_used_by_backward(const void* block) {
  with_tensor_sample(block, [](const Sample& sample) { note_graph_fate(sample.site, GraphFate::ran); });
}

bool may_be_sampled(const void* block) { return filter_cell(block).load(std::memory_order_relaxed) != 0; }

void visit_sampled_blocks(void (*visit)(const LiveBlock&)) {
  samples.for_each([&](std::uintptr_t block, const Sample& sample) {
    visit({{block, block + sample.own_bytes},
           sample.bytes,
           sample.site,
           false,
           sample.role,
           sample.progress,
           sample.tag});
  });
}

const CountedSite* count_device_tensor(Space space, const void* block, std::int64_t bytes) {
  const ScopedValue on_device(making_in, space);
  const CountedSite* site =
      bytes < 0 ? nullptr : maybe_sample(block, static_cast<std::uint64_t>(bytes), BlockKind::device_tensor);
  change_device_bytes(space, bytes);
  if (bytes >= 0) return site;
  own_progress.uncounted = kAllocationsPerDeviceFree;
  forget_if_sampled(block);
  return nullptr;
}

/// The first page of a small block stands for all of it.
void count_copied_samples(const PageMap& page_map) {
  look_at_samples([&](std::uintptr_t block, const Sample& sample, std::int64_t bytes) {
    if (sample.kind == BlockKind::block && sample.own_bytes <= system_page_bytes() &&
        sample.made_at_depth < fork_depth && page_map.unshared_bytes({block, block + 1}) != 0)
      add_bytes_beside(sample.site, BlockKind::copied, bytes);
  });
}

std::int64_t count_unfilled_samples() {
  std::int64_t all = 0;
  clear_bytes_of(BlockKind::unfilled);
  clear_bytes_of(BlockKind::unfilled_tensor);
  look_at_samples([&](std::uintptr_t block, const Sample& sample, std::int64_t bytes) {
    const std::size_t page_bytes = system_page_bytes();
    const AddressRange pages{align_up(block, page_bytes), align_down(block + sample.own_bytes, page_bytes)};
    if (sample.kind == BlockKind::device_tensor || pages.begin >= pages.end) return;
    const double filled = static_cast<double>(touched_bytes(pages)) / static_cast<double>(pages.size());
    const auto unfilled = static_cast<std::int64_t>(static_cast<double>(bytes) * (1 - filled));
    const BlockKind kind = sample.kind == BlockKind::tensor ? BlockKind::unfilled_tensor : BlockKind::unfilled;
    if (sample.own_bytes > kMostPieceBytes) add_bytes_beside(sample.site, kind, unfilled);
    all += unfilled;
  });
  return all;
}

const char* prove_counting(const BlockSource& source, BlockKind kind) {
  void* block = source.allocate(source.context, kSampleBytes);
  if (block == nullptr) return "it could get no block";
  const bool counted = kind_of_sample(block) == kind;
  source.release(source.context, block);
  if (!counted) return "it did not count a block";
  return kind_of_sample(block) ? "it did not see a block being freed" : nullptr;
}

void begin_history() { history_began = true; }

}  // namespace memprobe::guard

#include "target/program/memory/counting.h"

#include <bit>
#include <cerrno>
#include <utility>

#include "target/guard/address_table.h"
#include "target/program/faults/blocks.h"
#include "target/program/memory/activity.h"
#include "target/program/runtime/process.h"
#include "target/program/runtime/python.h"
#include "target/program/runtime/python_stacks.h"
#include "target/program/runtime/sites.h"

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

struct Sample {
  CountedSite* site;
  std::int64_t bytes;  ///< that it stands for
  std::uint32_t made_at_depth;
  bool is_small;  ///< so its first page stands for all of it
};

struct ThreadProgress {
  std::uint64_t random;
  std::int64_t until_tick;
  std::uint64_t pause;
  unsigned uncounted;  ///< of the next allocations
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

std::atomic<std::uint16_t>& filter_cell(const void* block) {
  return sample_filter[address_of(block) * 0x9e3779b97f4a7c15 >> (64 - kSampleFilterBits)];
}

/// A fixed stride would meet the same allocation of a loop each time.
std::uint64_t random_below(std::uint64_t power_of_two) {
  own_progress.random = own_progress.random * 6364136223846793005 + 1442695040888963407;
  return (own_progress.random >> 24U) & (power_of_two - 1);
}

void tick(bool tensor) {
  const SavedErrno saved_errno;
  const RecursionGuard guard;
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
    return;
  }
  own.pause = 0;
  own.ticks_in_call = std::exchange(own.python_stack, python_stack) == python_stack ? own.ticks_in_call + 1 : 0;
  const std::uint64_t work =
      mix(mix(0, python_stack), !has_stack || own.ticks_in_call > kTicksOfLongCall ? native_work : 0);
  if (tensor && own.activity == Activity::working) forget_finished_constructor();
  while (own.until_tick <= 0) {
    add_progress(work, own.activity == Activity::in_constructor);
    own.until_tick += static_cast<std::int64_t>(random_below(2 * progress_per_tick()) + 1);
  }
}

/// The caller holds the lock.
void drop_sample(const void* block) {
  const Sample* sample = samples.find(address_of(block));
  if (sample == nullptr) return;
  change_held_bytes(sample->site, -sample->bytes);
  samples.erase(address_of(block));
  --filter_cell(block);
}

void take_sample(const void* block, std::uint64_t bytes, BlockKind kind, bool is_small = false) {
  const SavedErrno saved_errno;
  const RecursionGuard guard;
  const Sample sample{current_counted_site(kind), static_cast<std::int64_t>(bytes), fork_depth, is_small};
  const Lock lock(history_mutex());
  drop_sample(block);  // if its free went unseen
  if (!samples.insert(address_of(block), sample)) return;
  change_held_bytes(sample.site, sample.bytes);
  ++filter_cell(block);
  sample_bytes = kSampleBytes << (samples.size() / kSamplesPerHalving);
}

/// Counts an allocation as progress, and gives it stacks with a chance that grows with its size.
void maybe_sample(const void* block, std::uint64_t bytes, BlockKind kind) {
  if (in_allocator || !count_progress(kind)) return;
  const std::uint64_t one_in = sample_bytes.load(std::memory_order_relaxed);
  if (random_below(one_in) < bytes)
    take_sample(block, std::max<std::uint64_t>(bytes, one_in), kind,
                kind == BlockKind::block && bytes <= system_page_bytes());
}

void forget_if_sampled(const void* block) {
  if (in_allocator || filter_cell(block).load(std::memory_order_relaxed) == 0) return;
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

bool count_progress(BlockKind kind) {
  const bool tensor = kind == BlockKind::tensor || kind == BlockKind::device_tensor;
  if (!history_began.load(std::memory_order_relaxed)) return false;
  ThreadProgress& own = own_progress;
  own.uncounted = tensor ? 0 : own.uncounted;
  if (own.uncounted != 0) {
    --own.uncounted;
    return own.activity != Activity::once;
  }
  if (kind != BlockKind::block && own.pause != 0) own.until_tick = 0;  // the work may have begun
  own.until_tick -= tensor && own.pause == 0 ? std::int64_t{kProgressPerTensor} : 1;
  if (own.until_tick <= 0) tick(tensor);
  return own.activity != Activity::once;
}

CountedSite* current_counted_site(BlockKind kind) {
  return find_counted_site(kind, own_progress.activity == Activity::compiling);
}

void count_allocated(void* block) {
  const bool tensor = !in_allocator && std::exchange(making_tensor, false);
  if (block == nullptr) return;
  const std::size_t bytes = platform_usable_size(block);
  change_live_bytes(static_cast<std::int64_t>(bytes));
  const BlockKind kind = tensor ? BlockKind::tensor : BlockKind::block;
  proving && !in_allocator ? take_sample(block, bytes, kind) : maybe_sample(block, bytes, kind);
}

void count_freed(void* block) {
  change_live_bytes(-static_cast<std::int64_t>(platform_usable_size(block)));
  forget_if_sampled(block);
}

void count_device_tensor(const void* block, std::int64_t bytes) {
  change_device_bytes(bytes);
  if (bytes >= 0) return maybe_sample(block, static_cast<std::uint64_t>(bytes), BlockKind::device_tensor);
  own_progress.uncounted = kAllocationsPerDeviceFree;
  forget_if_sampled(block);
}

void count_copied_samples(const PageMap& page_map) {
  constexpr std::size_t kMostLookedAt = 1024;  // each costs a system call
  const std::size_t one_in = std::bit_ceil(samples.size() / kMostLookedAt + 1);
  samples.for_each([&](std::uintptr_t block, const Sample& sample) {
    if (sample.is_small && sample.made_at_depth < fork_depth && mix(0, block) % one_in == 0 &&
        page_map.unshared_bytes({block, block + 1}) != 0)
      add_copied_bytes(sample.site, sample.bytes * static_cast<std::int64_t>(one_in));
  });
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

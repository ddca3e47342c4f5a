#pragma once

// All that the library knows while it counts. `Levels` change with every block, and are atomic. `Counts` are reached
// only through `with_counts`, so a function that takes them runs under their lock.

#include "in_process/guard/address_space.h"
#include "in_process/guard/address_table.h"
#include "in_process/program/counting/message.h"
#include "in_process/program/counting/time_share.h"
#include "in_process/program/runtime/guarded.h"
#include "in_process/program/runtime/process.h"
#include "memprobe/live_block.h"
#include "memprobe/peak_record.h"

namespace memprobe::guard {

inline constexpr std::size_t kMaxCountedSites = 65'536;
inline constexpr unsigned kSampleFilterBits = 18;
inline constexpr auto kRelaxed = std::memory_order_relaxed;

/// Where a stack shows several, the last counts.
enum class Activity : std::uint8_t {
  working,
  in_constructor,  ///< work that repeats below an `__init__`, as under `unittest.main()`
  loading,         ///< building a model or a data set, or reading weights: no progress, though it may leak
  compiling,       ///< the same, with thousands of different stacks
  once,            ///< importing an installed package, or exiting
};

/// One native stack under one Python stack.
struct SiteKey {
  const RawStack* stack;
  std::uint32_t python_stack;
  BlockKind kind;
  Space space;
};

struct CountedSite : SiteKey {
  bool is_described;  ///< to the supervisor
  bool was_large;
  bool is_sampled;  ///< one of its blocks has stood for others too
  Role role;        ///< that its tensors begin with
  Phase phase;
  std::int64_t bytes;
  std::int64_t least_bytes;  ///< in this span
  std::int64_t sent_bytes;
  std::int64_t first_bytes;   ///< as the history began
  std::int64_t block_bytes;   ///< the size of its latest block
  std::int64_t listed_bytes;  ///< for one of pytest's tests
};

struct RoleCounts {
  RoleBytes bytes;
  RoleBytes blocks;
};

/// A new peak comes with nearly every allocation of a growing program, so nothing is copied then. A site saves what it
/// held when it first changes after that.
struct SiteAtPeak {
  RoleCounts now;
  RoleCounts saved;
  std::uint64_t saved_for;  ///< the number of a peak
  std::uint64_t sent_hash;  ///< 0 until the supervisor has had its figures
  TensorShape shape;
  std::int64_t shape_bytes;
  GraphFate graph_fate;
};

/// What a LayerRecord is made from.
struct Layer {
  std::uint64_t module;
  std::uint64_t module_type;
  std::uint64_t finished;
  std::uint32_t maker_stack;
  const char* node_type;
};

/// The part of a site's tensors that one layer has made.
struct PartAtPeak : SiteAtPeak {
  std::uint32_t site;
  LayerRecord layer;
};

struct Sample : LiveBlock {
  std::uint64_t peak_number;  ///< as it was made

  [[nodiscard]] std::int64_t blocks() const {
    return bytes / std::max<std::int64_t>(static_cast<std::int64_t>(size), 1);
  }
};

/// How much of a mapping is live.
enum class MappingSize : std::uint8_t {
  arena,         ///< all: Python has filled it
  piece,         ///< all for growth, which it then shows at once; and what was touched for the peak
  pool,          ///< what was touched
  newest_arena,  ///< the same, until Python asks for another
};

enum class Backing : std::uint8_t {
  own_memory,
  shared_memory,
  file_in_memory,  ///< a private mapping of a file that is itself memory, as in /dev/shm
  copied_file,     ///< a page is live once it has been written to
  file,            ///< the system can take every page back
};

struct MappedUse {
  std::int64_t touched;  ///< the live bytes
  std::int64_t clean;    ///< resident pages of the file
};

/// It is a cell of a BlockTable.
struct Mapped {
  std::uint64_t is_used;
  LiveBlock block;
  MappingSize form;
  Backing backing;
  bool continues_another;  ///< the two were one, and have been given different roles
  std::uint16_t file;      ///< the number of its name
  MappedUse use;
  std::int64_t touched_there;  ///< by the process that made it

  [[nodiscard]] AddressRange pages() const { return {block.address, block.address + block.size}; }
  [[nodiscard]] bool is_of_file() const { return backing >= Backing::file_in_memory; }

  [[nodiscard]] Mapped part(AddressRange within) const {
    Mapped one = *this;
    one.continues_another = continues_another || within.begin != block.address;
    one.block.address = within.begin;
    one.block.size = within.size();
    return one;
  }
};

/// A tensor that did not come from malloc.
struct ForeignTensor {
  std::size_t bytes;
  std::size_t rounding_bytes;  ///< of a pinned one, that no tensor asked for
};

/// A storage on a device whose allocator tells nobody, as it was last seen.
struct DeviceStorage {
  std::uintptr_t data;
  std::int64_t bytes;
  std::uint16_t device;

  bool operator==(const DeviceStorage&) const = default;
};

inline constexpr std::size_t kLatestStorages = 8;

/// The run since start-up, as spans of equal progress.
struct History {
  std::uint64_t progress;
  std::uint64_t constructor_progress;
  std::uint64_t next_look_at_pages;
  unsigned restarts;
  unsigned merges;      ///< of each two spans into one
  std::uint64_t ticks;  ///< in this span, as are the next three
  double work_since_sum;
  std::int64_t allocated_bytes;
  std::int64_t allocated_device_bytes;
  std::int64_t resident_bytes;  ///< as last read
  std::size_t spans;
  std::size_t step_tensors;
  std::int64_t first_live_bytes;
  std::int64_t written_gain;  ///< above those
};

/// How a process stood when it was last asked whether it only waits for work.
struct Idleness {
  std::int64_t nanoseconds;
  std::int64_t busy_nanoseconds;
  std::int64_t tensors;
  std::int64_t bytes;  ///< live when it was last at work
  bool was_idle;
};

struct LastSentPeak {
  std::int64_t peak_bytes;
  std::int64_t moved_bytes;  ///< to other roles since
  std::int64_t nanoseconds;
  std::int64_t first_nanoseconds;
};

/// The curve and the high moments of one space, in moments.cpp.
struct SpaceHistory;

struct PeakOfSpace {
  LastSentPeak last_sent;
  std::uint32_t pauses;   ///< that had begun by the peak
  SpaceHistory* history;  ///< mapped when it is first needed
};

/// When a thread at the peak next waits for the supervisor.
struct PeakPauses {
  std::int64_t highest_bytes;
  std::uint32_t returns_to_skip;
  std::uint32_t stack_of_new_block;  ///< of the last one, if the supervisor wants the next line; else 0
  const void* maker_of_new_block;    ///< a thread
  bool has_fallen;
};

struct ResidentMoment {
  ResidentRecord record;
  std::uint32_t python_stack;
  std::array<MappedFileRecord, 256> files;
};

struct TestCounts {
  std::int64_t kept_bytes;
  // Above the start of the call.
  std::int64_t own_bytes;
  std::int64_t library_bytes;
  std::int64_t highest_own_bytes;
  std::int64_t highest_bytes;
  std::int64_t listed_bytes;
  std::int64_t paused_bytes;
};

struct Counts {
  AddressTable<std::uint32_t> sites_by_hash;
  std::array<CountedSite, kMaxCountedSites> all_sites;
  std::array<SiteAtPeak, kMaxCountedSites> sites_at_peak;
  AddressTable<std::uint32_t> parts_by_hash;
  std::array<PartAtPeak, kMaxCountedSites> all_parts;  ///< the first stands for none
  std::uint32_t step;
  bool is_after_backward;
  std::array<std::uint32_t, kMaxCountedSites> large_sites;  ///< all that ever were
  std::size_t large_site_count;

  AddressTable<Sample> samples;
  AddressTable<ForeignTensor> foreign_tensors;
  AddressTable<DeviceStorage> device_storages;
  std::array<std::uintptr_t, kLatestStorages> latest_storages;
  std::size_t storages_seen;
  std::size_t storage_turns;
  std::array<Mapped, 65'536> all_mappings;  ///< in the order of their addresses
  BlockTables tables;                       ///< where the supervisor finds those and the samples
  std::uintptr_t newest_arena;
  AddressTable<std::uint16_t> files_by_hash;
  std::array<FileName, 1024> file_names;
  std::array<RoleBytes, kSpaces> role_bytes;
  ForeignTensor pinned;  ///< in all

  AddressTable<unsigned> times_seen;            ///< of stacks below an `__init__`
  AddressTable<Activity> working_constructors;  ///< by the stack that ends in the `__init__`
  AddressTable<std::uint64_t> work_first_seen;
  std::uint64_t earlier_progress;  ///< before the history began anew
  History history;
  Idleness idleness;
  TestCounts test;

  std::uint32_t pauses;
  std::array<PeakPauses, kSpaces> peak_pauses;
  TimeShare<10> time_for_mappings;
  TimeShare<10> time_for_moments;
  TimeShare<250> time_for_copies;
  TimeShare<0> time_for_files;
  TimeShare<0> time_for_files_at_rise;
  TimeShare<0> time_for_static_data;
  std::int64_t faults_at_recount;
  std::int64_t touched_since_moment;  ///< what recounts of mappings have added since the last moment on the host
  std::int64_t static_bytes;
  ResidentMoment scratch_moment;

  /// A forked process begins these anew.
  struct Own {
    std::array<PeakOfSpace, kSpaces> peaks;
    std::array<ResidentMoment, 2> resident_moments;  ///< at the live peak, and the highest
    Message outbox;
  } own;

  std::span<CountedSite> sites() { return std::span(all_sites).first(sites_by_hash.size()); }
  std::span<PartAtPeak> parts() { return std::span(all_parts).subspan(1, parts_by_hash.size()); }
  std::span<Mapped> mappings() { return std::span(all_mappings).first(tables.mappings.count); }
  [[nodiscard]] std::uint64_t progress_ever() const { return earlier_progress + history.progress; }
};

/// By the latest block that got a site.
struct Moment {
  std::atomic<std::uint32_t> python_stack;
  std::atomic<std::int64_t> nanoseconds;
};

struct SpaceLevels {
  std::atomic<std::int64_t> live_bytes;  ///< on the host, as far as they were touched
  std::atomic<std::int64_t> peak_bytes;
  std::atomic<std::uint64_t> peak_number;  ///< a live block was part of the peak if this has risen since it was made
  Moment peak_moment;
  std::atomic<std::int64_t> reserved_bytes;
  std::atomic<std::size_t> refused_bytes;
};

/// Two threads may race for an extreme, which then is off by one block.
struct Levels {
  std::atomic<bool> has_begun;  ///< until then, the process makes no progress and takes no stacks
  /// Tensors come from elsewhere than malloc, as they do from LibTorch's mimalloc on Arm.
  std::atomic<bool> libtorch_has_own_allocator;
  std::atomic<bool> is_at_checkpoint;
  /// For a test above its budget. The block that was being made at its last pause had no holder yet.
  std::atomic<bool> wants_next_tensor;
  std::atomic<bool> may_have_mapped_tensors;
  std::atomic<std::int64_t> gradients;  ///< how often one was looked up to be written
  std::atomic<bool> saw_activation;
  std::atomic<unsigned> sample_doublings;  ///< of the bytes between two samples
  std::atomic<std::size_t> compiler_sites;
  std::uint16_t fork_depth;  ///< how many forks lie between the start of the program and this process
  std::atomic<std::int64_t> untouched_bytes;
  /// Below this level a peak has ended, about which the kernel has not been asked yet; or 0.
  std::atomic<std::int64_t> end_of_new_peak;
  std::atomic<std::int64_t> device_bytes;
  // In this span.
  std::atomic<std::int64_t> least_live_bytes;
  std::atomic<std::int64_t> most_live_bytes;
  std::atomic<std::int64_t> least_device_bytes;
  Moment latest_moment;
  std::array<SpaceLevels, kSpaces> spaces;
  /// How many samples have each index. It spares nearly every free the lock.
  std::array<std::atomic<std::uint16_t>, std::size_t{1} << kSampleFilterBits> sample_filter;
  std::atomic<bool> has_silent_device;
  std::array<std::atomic<std::uint16_t>, 16'384> storage_filter;  ///< the same for its storages
};

struct ThreadCounts {
  std::uint64_t random;
  std::int64_t until_tick;
  std::uint64_t skipped_in_start_up;  ///< allocations between two looks at its stack; 0 at work
  unsigned uncounted;                 ///< of the next allocations
  bool should_send;                   ///< the outbox, once the block that malloc has just made is known
  bool should_look_at_pages;
  Activity activity;
  std::uint32_t python_stack;   ///< at the last tick
  std::uint64_t ticks_in_call;  ///< since that changed
  /// The size that was asked for, if its next block is a tensor. Counting that clears it, as LibTorch may throw.
  std::size_t making_tensor;
  AddressRange last_tensor;
  std::optional<TensorShape> next_shape;
  std::optional<Space> refused_in;  ///< under a lock of that device's allocator, where it could not wait
};

inline constinit Guarded<Counts> guarded_counts;
inline constinit Levels levels{};
inline constinit thread_local ThreadCounts this_thread{};

/// Work that does not get the lock is counted, and the run is then no pass.
template <typename Work>
void with_counts(Work work) {
  const RecursionGuard guard;
  if (!guarded_counts.with(work)) ++program->skipped_counts;
}

inline std::int64_t live_bytes_in(Space space) { return levels.spaces[space].live_bytes.load(kRelaxed); }

}  // namespace memprobe::guard

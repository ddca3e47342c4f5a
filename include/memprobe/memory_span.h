#pragma once

// What each process tells the supervisor under `run --leaks`: a SpanRecord, and then its SiteChanges.

#include <cstdint>

#include "memprobe/counts.h"

namespace memprobe {

/// A process's progress is the number of its allocations outside start-up code. A tensor counts as this many, which is
/// about how many blocks an operator makes with it.
inline constexpr std::uint64_t kProgressPerTensor = 16;

/// Less progress than this tells nothing.
inline constexpr std::uint64_t kLeastProgress = 4096;

/// A run is cut into spans of equal progress. When it has this many, each two become one.
inline constexpr std::size_t kMaxMemorySpans = 128;
inline constexpr std::uint64_t kFirstSpanProgress = 64;
inline constexpr std::size_t kSpansPerCheckpoint = 8;

/// Stacks are taken for one in about this many allocated bytes.
inline constexpr std::uint64_t kSampleBytes = 8192;

/// A larger mapping is a pool, which is live as far as it was touched. Growth inside one of this size would be within
/// the usual tolerance.
inline constexpr std::uint32_t kMostPieceBytes = 2 << 20;

enum class BlockKind : std::uint8_t {
  tensor,
  block,
  mapping,
  device_tensor,
  // The rest are no part of the live bytes. Each stands beside a site of another kind, with the same stacks.
  copied,    ///< inherited pages that a forked process has written to
  unfilled,  ///< pages of large malloc blocks that were never touched
  unfilled_tensor,
};

constexpr bool is_unfilled(BlockKind kind) { return kind >= BlockKind::unfilled; }

struct MemorySpan {
  double seconds = 0;  ///< at its end, on the monotonic clock
  std::int64_t least_live_bytes = 0;
  std::int64_t most_live_bytes = 0;
  std::int64_t resident_bytes = 0;   ///< at its end, without pages that a file backs
  std::int64_t allocated_bytes = 0;  ///< freed or not; an estimate
  double work_since = 0;             ///< the mean progress at which the code that ran in it had first run
  // The same for PyTorch's tensors on GPUs.
  std::int64_t least_device_bytes = 0;
  std::int64_t allocated_device_bytes = 0;
  std::int64_t untouched_bytes = 0;    ///< of small mappings, which are live in full
  std::int64_t unaccounted_bytes = 0;  ///< resident outside malloc's heap and all counted mappings, plus any constant
  std::int64_t tensors_so_far = 0;
  std::int64_t tensors_per_step = 0;  ///< 0 where no sequence of them repeats
  std::int64_t gradients_so_far = 0;  ///< it rises while the process trains
};

struct SpanRecord {
  SentBool first = false;  ///< what the process sent before, if anything, was start-up
  std::uint32_t changes = 0;
  std::uint64_t progress_ever = 0;  ///< at its end; unlike that of the history, it survives a new start
  MemorySpan span;
};

struct SiteChange {
  std::uint32_t site = 0;
  std::int64_t bytes = 0;  ///< by how much the least that the site held differs from that of the last span
};

/// For a new high. A SiteGain follows for each site that has gained much since the history began.
struct GainsRecord {
  double seconds = 0;  ///< on the monotonic clock
  std::uint32_t sites = 0;
};

struct SiteGain {
  std::uint32_t site = 0;
  std::int64_t bytes = 0;
  std::int64_t block_bytes = 0;  ///< the size of its latest block
};

/// It comes before any other part that names the site. Its Python stack follows.
struct SiteRecord {
  std::uint32_t site = 0;
  BlockKind kind = BlockKind::block;
  RawStack stack;
  std::int64_t block_bytes = 0;  ///< the size of one of its blocks
};

}  // namespace memprobe

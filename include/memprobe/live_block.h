#pragma once

// How a process keeps its sampled blocks and its mappings. The supervisor reads them there, when it looks for holders.

#include <cstdint>

#include "memprobe/memory_span.h"
#include "memprobe/role.h"

namespace memprobe {

inline constexpr std::uint32_t kNoSite = UINT32_MAX;

/// Whether a block counts for pytest's tests. A native library's does only if it is freed again within the call.
enum class TestShare : std::uint8_t { none, own, library };

/// The plugin has these numbers too.
enum class TestPhase : std::uint8_t {
  other,    ///< pytest's own work, or that of a fixture with a wider scope
  fixture,  ///< one of the test's own
  call,
};

struct TestTag {
  std::uint32_t test = 0;  ///< the number of the one that made it, or 0
  TestShare share = TestShare::none;
  TestPhase phase = TestPhase::other;
};

/// Who asked for a block.
enum class Maker : std::uint8_t {
  native,
  objects,      ///< Python or NumPy, so an object leads to it
  python_pool,  ///< Python keeps objects in it
  backward_pass,
  pinned,  ///< for copies to a GPU; PyTorch keeps it when its tensor has gone
};

struct LiveBlock {
  std::uint64_t address = 0;
  std::uint64_t size = 0;
  std::int64_t bytes = 0;     ///< that it stands for
  std::uint64_t made_at = 0;  ///< the process's progress then
  std::uint32_t site = 0;     ///< may be `kNoSite`
  std::uint32_t python_stack = 0;
  TestTag tag;
  std::uint16_t fork_depth = 0;  ///< of the process that made it
  std::int16_t times_saved = 0;
  BlockKind kind{};  ///< all zeros, so that a table of these takes no room in the library's file
  Role role = Role::parameters;
  Maker maker = Maker::native;
  Space space = kHostSpace;
  std::uint32_t part = 0;  ///< as in PeakSiteRecord
};

/// Cells that each start with a word, which is 0 in an empty one. A LiveBlock follows that.
struct BlockTable {
  std::uint64_t cells = 0;
  std::uint64_t count = 0;
  std::uint64_t cell_bytes = 0;
};

struct BlockTables {
  BlockTable samples;
  BlockTable mappings;
};

}  // namespace memprobe

#pragma once

// The bytes that are alive in this process, in all and for each site, which go to the supervisor span by span.

#include <pthread.h>

#include <cstdint>
#include <span>

#include "memprobe/memory_span.h"
#include "memprobe/role.h"
#include "in_process/guard/address_space.h"
#include "in_process/program/runtime/connection.h"

namespace memprobe::guard {

inline constexpr std::size_t kMaxCountedSites = 65'536;

/// One native stack under one Python stack.
struct CountedSite {
  const RawStack* stack;
  std::uint32_t python_stack;
  BlockKind kind;
  Space space;
  bool described;  ///< to the supervisor
  std::int64_t bytes;
  std::int64_t least_bytes;  ///< in this span
  std::int64_t sent_bytes;
  std::int64_t block_bytes;  ///< the size of its latest block
};

/// Whether a block counts for pytest's tests. A native library's does only if it is freed again within the call.
enum class TestShare : std::uint8_t { none, own, librarys };

struct TestTag {
  std::uint32_t test;  ///< the number of the one that made it, or 0
  TestShare share;
  bool in_call;
};

/// A sample of the blocks, or a mapping.
struct LiveBlock {
  AddressRange range;
  std::int64_t bytes;       ///< that it stands for
  const CountedSite* site;  ///< may be null
  bool is_arena;
  Role role;
  std::uint64_t made_at;  ///< by `progress_ever`
  TestTag tag;
};

enum class SiteStacks : std::uint8_t {
  both,
  both_if_room,  ///< a compiler gets little room, so that enough is left for the program's own work
  none,
  native,  ///< for a pool that is made during an import, whose line says nothing of what fills it
};

std::int64_t touched_live_bytes();
std::int64_t live_bytes_in(Space space);

/// These two need no lock. `untouched` bytes count as growth, and not for the peak.
void change_live_bytes(std::int64_t bytes, std::int64_t untouched = 0);
void change_device_bytes(Space space, std::int64_t bytes);

/// Finds the site of the call that this thread is making. It takes the lock itself. Calls that there is no room for
/// share one without stacks.
CountedSite* find_counted_site(BlockKind kind, SiteStacks stacks, Space space = kHostSpace);

pthread_mutex_t& history_mutex();

// For the rest, the caller holds that lock.

std::span<CountedSite> counted_sites();
std::uint32_t number_of(const CountedSite& site);
void send_site(const CountedSite& site, Connection& connection);

/// `site` may be null.
void change_held_bytes(CountedSite* site, std::int64_t bytes);

/// For the kinds that stand beside a site, and are counted anew each time. `site` may be null.
void add_bytes_beside(const CountedSite* site, BlockKind kind, std::int64_t bytes);
void clear_bytes_of(BlockKind kind);

/// It goes on when the history begins anew, as the second does not.
std::uint64_t progress_ever();
std::uint64_t progress_in_history();

/// How much progress one call of `add_progress` stands for. It grows with the run, so a long one costs next to nothing.
std::uint64_t progress_per_tick();

/// `work` identifies the code that is running. Says whether it is time to ask the kernel about the pages again.
bool add_progress(std::uint64_t work, bool in_constructor);

/// For when tensors are made outside any `__init__`. If most work so far was below one, that was loading after all, and
/// the history begins anew.
void forget_finished_constructor();

void restart_history();

}  // namespace memprobe::guard

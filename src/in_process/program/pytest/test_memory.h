#pragma once

// How far the call of one of pytest's tests rises, and what the test keeps. Both are sums over the sampled blocks.

#include "memprobe/test_record.h"
#include "in_process/program/memory/history.h"
#include "in_process/program/runtime/libraries.h"

namespace memprobe::guard {

/// The plugin has these numbers too.
enum class TestPhase : std::uint8_t {
  other,    ///< pytest's own work, or that of a fixture with a wider scope
  fixture,  ///< one of the test's own
  call,
};

/// Whether the plugin runs tests in this very process.
bool runs_tests();

/// For a block that is being made. `caller` may be null for a tensor.
TestTag tag_for_test(BlockKind kind, const LibraryInfo* caller);
/// Only a test with a limit can fail, so only that needs stacks.
SiteStacks stacks_for_test(std::uint64_t block_bytes);

/// The caller holds `history_mutex`.
void count_for_test(TestTag tag, std::int64_t bytes);

// For the rest, the caller holds no lock.

/// For after a block was counted. While a call is above its budget, it notes the sites and looks for their holders.
void look_at_rise_of_test(const void* block, bool is_tensor);

void begin_test(std::int64_t budget_bytes, std::int64_t retained_bytes);
/// Returns the one before.
TestPhase enter_test_phase(TestPhase phase);
std::int64_t bytes_kept_by_test();

/// For before the next one. It needs to be called without the GIL.
void find_holders_for_test(TestQuestion question);
/// Completes a record that asks about the rise or about what is kept, and sends it with its sites.
void send_test_memory(TestRecord& record, Connection& connection);

}  // namespace memprobe::guard

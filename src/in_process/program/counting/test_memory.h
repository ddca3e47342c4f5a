#pragma once

// How far the call of one of pytest's tests rises, and what the test keeps. Both are sums over the sampled blocks.

#include "in_process/program/counting/sites.h"
#include "in_process/program/runtime/libraries.h"
#include "memprobe/test_record.h"

namespace memprobe::guard {

/// Whether the plugin runs tests in this very process.
bool runs_tests();
std::uint32_t running_test_number();
/// For a block that is being made.
TestTag tag_for_test(BlockKind kind, const LibraryInfo* caller, bool is_arena = false);
/// Only a test with a limit can fail, so only that needs stacks.
SiteStacks stacks_for_test(std::uint64_t block_bytes);
void count_for_test(Counts& counts, TestTag tag, std::int64_t bytes);

// For the rest, the caller holds no lock.

/// For after a block was counted. While a call is above its budget, its holders are looked for as it rises.
bool should_pause_for_test(bool is_tensor);

void begin_test(std::int64_t budget_bytes, std::int64_t retained_bytes);
/// Returns the one before.
TestPhase enter_test_phase(TestPhase phase);
std::int64_t bytes_kept_by_test();
/// Completes a record that asks about the rise or about what is kept, and writes it with its sites.
void write_test_memory(TestRecord record, Message& question);

}  // namespace memprobe::guard

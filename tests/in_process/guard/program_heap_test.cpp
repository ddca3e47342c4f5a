#include <gtest/gtest.h>

#include <algorithm>
#include <deque>

#include "in_process/guard/guarded_heap.h"
#include "readable.h"

namespace memprobe::guard {
namespace {

/// A whole program's run never ends, so its slots go round many times.
TEST(ProgramHeap, LiveBlocksKeepTheirBytesAndGuardsAndRecentlyFreedOnesStayClosed) {
  static GuardedHeap heap;
  ASSERT_TRUE(heap.begin_program());
  heap.set_fault_handler([](FaultKind, std::uintptr_t, const BlockRecord&) { ADD_FAILURE() << "a false alarm"; });
  struct Block {
    unsigned char* bytes;
    std::size_t size;
  };
  std::deque<Block> live;
  std::deque<Block> freed;
  for (std::size_t step = 0; step < 2 * Arena::kMaxSlots; ++step) {
    const std::size_t size = step % 50 == 0 ? 300'000 + step % 7 * 50'000 : step % 5000 + 1;
    const Allocation asked{
        .size_bytes = size, .zeroed = step % 3 == 0, .tensor = true, .placement = Placement::against_next_page};
    auto* bytes = static_cast<unsigned char*>(heap.allocate(asked, nullptr));
    ASSERT_TRUE(heap.has_guard_pages(bytes) && !readable(bytes + size)) << step;
    ASSERT_TRUE(!asked.zeroed || (bytes[0] == 0 && bytes[size - 1] == 0)) << step;
    std::fill_n(bytes, size, static_cast<unsigned char>(size));
    live.push_back({bytes, size});
    if (live.size() < 100) continue;

    const Block oldest = live.front();
    live.pop_front();
    ASSERT_EQ(oldest.bytes[oldest.size - 1], static_cast<unsigned char>(oldest.size)) << step;
    ASSERT_TRUE(heap.release(oldest.bytes));
    freed.push_back(oldest);
    ASSERT_FALSE(readable(freed.front().bytes)) << step;
    if (freed.size() == 400) freed.pop_front();
  }
}

TEST(ProgramHeap, SlotsOfDroppedDataSetsServeBlocksOfAnyOtherSize) {
  static GuardedHeap heap;
  ASSERT_TRUE(heap.begin_program());
  for (const std::size_t size : {4000U, 8000U, 16'000U, 100'000U, 4000U}) {
    std::vector<void*> blocks;
    while (heap.spare_slots() != 0) blocks.push_back(heap.allocate({.size_bytes = size, .tensor = true}, nullptr));
    ASSERT_GT(blocks.size(), 1000U);
    ASSERT_TRUE(std::ranges::all_of(blocks, [](void* block) { return heap.has_guard_pages(block); })) << size;
    for (void* block : blocks) heap.release(block);
  }
  EXPECT_TRUE(heap.has_guard_pages(heap.allocate({.size_bytes = std::size_t{1} << 30U}, nullptr)));
}

TEST(ProgramHeap, PagesThatAFaultOpenedCloseAgainAndTheBlockStaysOpen) {
  static GuardedHeap heap;
  ASSERT_TRUE(heap.begin_program());
  auto* block = static_cast<unsigned char*>(heap.allocate({.size_bytes = 10, .tensor = true}, nullptr));
  const std::array outside{block + 10, block - 100'000, block + 100'000};
  for (int turn = 0; turn < 20'000; ++turn) {
    for (unsigned char* address : outside) ASSERT_TRUE(heap.open_page(address_of(address), false) && readable(address));
    heap.close_stepped_pages();
    ASSERT_TRUE(readable(block) && std::ranges::none_of(outside, readable));
  }
  BlockRecord record;
  EXPECT_TRUE(heap.find_guarding_block(address_of(block + 10), record));
  EXPECT_FALSE(heap.find_guarding_block(address_of(block), record)) << "only the program can have closed that";
}

}  // namespace
}  // namespace memprobe::guard

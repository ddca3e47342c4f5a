#include <gtest/gtest.h>

#include <algorithm>
#include <deque>

#include "readable.h"
#include "target/guard/guarded_heap.h"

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

}  // namespace
}  // namespace memprobe::guard

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <algorithm>
#include <map>
#include <span>

#include "in_process/guard/guarded_heap.h"
#include "in_process/guard/ledger.h"
#include "readable.h"

namespace memprobe::guard {
namespace {

class Heap : public testing::Test {
 protected:
  struct Seen {
    FaultKind kind;
    std::int64_t offset;
  };

  void SetUp() override {
    faults.clear();
    heap.set_fault_handler([](FaultKind kind, std::uintptr_t address, const BlockRecord& block) {
      faults.push_back({kind, static_cast<std::int64_t>(address - block.address)});
    });
  }

  static unsigned char* take(std::size_t size_bytes, bool tensor = false, std::size_t alignment = kMallocAlignment) {
    return static_cast<unsigned char*>(
        heap.allocate({.size_bytes = size_bytes, .alignment_bytes = alignment, .tensor = tensor}, nullptr));
  }

  // The heap never gives its arena back, so the tests share one.
  static inline GuardedHeap heap;
  static inline std::vector<Seen> faults;
};

TEST_F(Heap, EveryTensorTouchesAClosedPageOnTheChosenSideAndHoldsTheFill) {
  EXPECT_TRUE(rc::check([](std::uint32_t seed, bool at_end, unsigned char fill) {
    const std::size_t size = seed % 300'000 + 1;
    RC_ASSERT(heap.begin_run({at_end ? Placement::against_next_page : Placement::against_previous_page, fill}));
    unsigned char* block = take(size, true);
    RC_ASSERT(static_cast<std::size_t>(std::count(block, block + size, fill)) == size);
    RC_ASSERT(!readable(at_end ? block + size : block - 1));
    RC_ASSERT(!readable(block + size + (1U << 20U)) && !readable(block - (1U << 20U)));
    std::fill_n(block, size, 0x55);
    RC_ASSERT(heap.release(block) && !readable(block));
    heap.end_run();
  }));
  EXPECT_TRUE(faults.empty());
}

TEST_F(Heap, ThroughAnyOrderOfTakesAndFreesLiveBlocksKeepTheirBytesAndFreedOnesStayClosed) {
  EXPECT_TRUE(rc::check([](const std::vector<std::uint32_t>& steps, bool at_end, unsigned char fill) {
    RC_ASSERT(heap.begin_run({at_end ? Placement::against_next_page : Placement::against_previous_page, fill}));
    std::vector<std::span<unsigned char>> live;
    std::vector<unsigned char*> freed;
    const auto holds = [](std::span<unsigned char> block, std::size_t value) {
      return std::ranges::count(block, static_cast<unsigned char>(value)) == std::ssize(block);
    };
    const auto release_last = [&] {
      RC_ASSERT(holds(live.back(), live.back().size()) && heap.release(live.back().data()));
      freed.push_back(live.back().data());
      live.pop_back();
    };
    for (const std::uint32_t step : steps) {
      if (step % 3 == 0 && !live.empty()) {
        std::swap(live[step % live.size()], live.back());
        release_last();
        continue;
      }
      // An argument's pages stay resident for the next run, and must not show what they held.
      const Allocation asked{
          .size_bytes = step % (2U << step % 18) + 1, .zeroed = step % 5 == 0, .tensor = step % 2 == 0};
      const std::span block(static_cast<unsigned char*>(heap.allocate(asked, step % 4 == 0 ? "x" : nullptr)),
                            asked.size_bytes);
      RC_ASSERT(holds(block, asked.zeroed ? 0 : fill));
      std::ranges::fill(live.emplace_back(block), static_cast<unsigned char>(block.size()));
    }
    while (!live.empty()) release_last();
    RC_ASSERT(std::ranges::none_of(freed, readable));
    RC_ASSERT(heap.end_run().surviving_blocks == 0U);
  }));
  EXPECT_TRUE(faults.empty());
}

TEST_F(Heap, ALargeArgumentsPagesAreWipedBeforeTheNextRunGetsThem) {
  for (const std::size_t size : {1'000'000U, 900'000U, 1'000'000U}) {
    ASSERT_TRUE(heap.begin_run({}));
    auto* block = static_cast<unsigned char*>(heap.allocate({.size_bytes = size, .tensor = true}, "x"));
    EXPECT_EQ(static_cast<std::size_t>(std::count(block, block + size, 0)), size);
    EXPECT_FALSE(readable(block + size));
    std::fill_n(block, size, 7);
    heap.release(block);
    heap.end_run();
  }
}

TEST_F(Heap, SqueezingLeavesNoSlackAfterTheBlocksOfItsLevel) {
  for (const Squeeze level : {Squeeze::none, Squeeze::plain_blocks, Squeeze::aligned_blocks_too}) {
    ASSERT_TRUE(heap.begin_run({.squeeze = level}));
    unsigned char* plain = take(12);
    unsigned char* aligned = take(40, false, 64);
    EXPECT_EQ(readable(plain + 12), level == Squeeze::none);
    EXPECT_EQ(readable(aligned + 40), level != Squeeze::aligned_blocks_too);
    heap.release(plain);
    heap.release(aligned);
    EXPECT_EQ(heap.end_run().slack_needs, Squeeze::aligned_blocks_too);
  }
}

TEST_F(Heap, ABlockMustGoBackTheWayItCame) {
  ASSERT_TRUE(heap.begin_run({}));
  for (const Family family : {Family::array_new, Family::single_new, Family::malloc})
    heap.release(heap.allocate({.size_bytes = 8, .family = Family::array_new}, nullptr), family);
  heap.end_run();
  ASSERT_EQ(faults.size(), 2U);
  EXPECT_EQ(faults[0].kind, FaultKind::mismatched_free);
}

TEST_F(Heap, BlocksKeepTheAlignmentAndSizeAskedFor) {
  ASSERT_TRUE(heap.begin_run({}));
  for (std::size_t alignment = 16; alignment <= 1U << 22U; alignment *= 4) {
    unsigned char* block = take(100, false, alignment);
    EXPECT_EQ(address_of(block) % alignment, 0U);
    EXPECT_EQ(heap.size_of(block), 100U);
    heap.release(block);
  }
  heap.end_run();
  EXPECT_TRUE(faults.empty());
}

TEST_F(Heap, AWriteIntoSlackIsSeenAtTheFreeOrAtTheEndOfTheRun) {
  ASSERT_TRUE(heap.begin_run({}));
  unsigned char* freed = take(12);
  unsigned char* kept = take(12);
  freed[13] = 9;
  kept[-2] = 9;
  heap.release(freed);
  heap.end_run();
  ASSERT_EQ(faults.size(), 2U);
  EXPECT_EQ(faults[0].kind, FaultKind::canary);
  EXPECT_EQ(faults[0].offset, 13);
  EXPECT_EQ(faults[1].offset, -2);
  EXPECT_TRUE(readable(kept)) << "a block that outlives its run stays valid";
  heap.release(kept);
}

TEST_F(Heap, ASecondFreeAndAnInteriorPointerAreInvalidAndAPlatformBlockIsNotOurs) {
  ASSERT_TRUE(heap.begin_run({}));
  unsigned char* block = take(64);
  heap.release(block + 8);
  heap.release(block);
  heap.release(block);
  EXPECT_FALSE(heap.release(std::make_unique<int>().get()));
  heap.end_run();
  ASSERT_EQ(faults.size(), 2U);
  EXPECT_EQ(faults[0].offset, 8);
  EXPECT_EQ(faults[1].kind, FaultKind::invalid_free);
}

TEST_F(Heap, PastItsBudgetSmallBlocksGetCanariesAndLargeOnesStillGetGuardPages) {
  ASSERT_TRUE(heap.begin_run({}));
  std::vector<unsigned char*> blocks;
  while (blocks.size() < GuardedHeap::kMaxLiveBlocks + 100) blocks.push_back(take(24));
  blocks.back()[24] = 9;
  blocks.push_back(take(1U << 20U, true));
  EXPECT_FALSE(readable(blocks.back() + (1U << 20U)));
  for (unsigned char* block : blocks) ASSERT_TRUE(heap.release(block));
  EXPECT_EQ(heap.end_run().canary_blocks, 100U);
  ASSERT_EQ(faults.size(), 1U);
  EXPECT_EQ(faults[0].offset, 24);
}

TEST_F(Heap, AnAllocationOverTheLimitIsRefused) {
  ASSERT_TRUE(heap.begin_run({.max_live_bytes = 1000}));
  unsigned char* block = take(600);
  EXPECT_EQ(take(600), nullptr);
  EXPECT_EQ(take(SIZE_MAX), nullptr);
  heap.release(block);
  EXPECT_TRUE(heap.release(take(600)));
  heap.end_run();
}

TEST(Ledger, AgreesWithAMapThroughAnyOrderOfAddsAndRemoves) {
  static Ledger ledger;
  std::map<std::uintptr_t, std::int64_t> model;
  std::int64_t total = 0;
  std::uint64_t state = 1;
  for (int step = 0; step < 200'000; ++step) {
    state = state * 6364136223846793005U + 1;
    const std::uintptr_t address = ((state >> 40U) % 20'000 + 1) * 16;
    if (const auto known = model.find(address); known != model.end()) {
      ledger.remove(bytes_at(address));
      total -= known->second;
      model.erase(known);
    } else {
      ledger.add(bytes_at(address), {.size_bytes = static_cast<std::size_t>(step)}, nullptr);
      total += model[address] = step;
    }
    ASSERT_EQ(ledger.live_bytes(), total);
  }
}

}  // namespace
}  // namespace memprobe::guard

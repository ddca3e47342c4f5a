// Plays random steps on a new heap, against a model that knows only what each block should hold.

#include <gtest/gtest.h>
#include <rapidcheck.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <cstring>
#include <fstream>
#include <random>
#include <span>
#include <thread>

#include "failing_calls.h"
#include "in_process/guard/guarded_heap.h"
#include "readable.h"

namespace memprobe::guard {
namespace {

struct Scenario {
  bool whole_program;
  bool small_arena;  ///< as under `ulimit -v`, so that slots run out and change their size class
  bool announces_locks;
  unsigned threads;
  unsigned fails_one_in;
  std::vector<std::uint32_t> steps;
};

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "the heap's model does not hold: %s\n", what);
  _exit(1);
}

bool holds_only(std::span<const unsigned char> bytes, unsigned char value) {
  return bytes.empty() || (bytes[0] == value && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0);
}

/// One thread's blocks.
class HeapModel {
 public:
  HeapModel(GuardedHeap& heap, const Scenario& scenario) : heap_(heap), scenario_(scenario) {}

  void play(std::uint32_t seed) {
    random_.seed(seed);
    const std::size_t kind = below(10);
    const std::size_t count = below(8) == 0 ? below(40) : 1;
    const std::size_t most_bytes = std::size_t{1} << below(count > 1 ? 18 : 22);
    for (std::size_t i = 0; i < count; ++i) {
      if (kind < 4) allocate(1 + below(most_bytes));
      if (kind == 4) allocate(last_freed_bytes_);
      if (kind > 4 && !live_.empty()) release(kind == 5);
    }
    if (!scenario_.whole_program && scenario_.threads == 1 && below(10) == 0) {
      heap_.end_run();
      require(heap_.begin_run({}), "a run begins");
    }
  }

  void finish() {
    while (!live_.empty()) release(false);
  }

 private:
  struct Block {
    std::span<unsigned char> bytes;
    unsigned char value;
    const unsigned char* guard;  ///< a byte beside it that must be closed, or null
  };

  std::size_t below(std::size_t limit) { return random_() % limit; }

  void allocate(std::size_t size) {
    const bool at_end = below(2) == 0;
    const Allocation asked{.size_bytes = size,
                           .alignment_bytes = std::size_t{16} << (below(8) == 0 ? below(12) : 0),
                           .zeroed = below(2) == 0,
                           .tensor = below(2) == 0,
                           .placement = at_end ? Placement::against_next_page : Placement::against_previous_page};
    // In a small arena a large block takes the room of several, and another thread may take all of it meanwhile.
    const bool within_budget =
        scenario_.fails_one_in == 0 && heap_.spare_slots() >= scenario_.threads &&
        (!scenario_.small_arena ||
         (scenario_.threads == 1 && size + asked.alignment_bytes <= 65'536 && large_blocks == 0));
    large_blocks += size > 32'768 || asked.alignment_bytes > 4096 ? 1 : 0;
    auto* bytes = static_cast<unsigned char*>(heap_.allocate(asked, below(4) == 0 ? "argument" : nullptr));
    require(bytes != nullptr && heap_.size_of(bytes) == size, "a block has its size");
    require(asked.tensor || address_of(bytes) % asked.alignment_bytes == 0, "a block is aligned");
    require(!asked.zeroed || holds_only({bytes, size}, 0), "a block is zeroed when asked");
    require(heap_.has_guard_pages(bytes) || !within_budget, "a block is guarded when the budget says so");
    const unsigned char* after =
        asked.tensor ? bytes + size : bytes_at(align_up(address_of(bytes + size), system_page_bytes()));
    Block& block = live_.emplace_back(Block{{bytes, size}, static_cast<unsigned char>(1 + below(255))});
    if (heap_.has_guard_pages(bytes)) block.guard = at_end ? after : bytes - 1;
    std::memset(bytes, block.value, size);
    check(block);
  }

  static void check(const Block& block) {
    require(holds_only(block.bytes, block.value), "a block is intact");
    require(block.guard == nullptr || !readable(block.guard), "a guard page is closed");
  }

  void release(bool locks) {
    std::swap(live_[below(live_.size())], live_.back());
    const Block block = live_.back();
    live_.pop_back();
    if (locks && scenario_.announces_locks) heap_.expect_locked_pages();
    if (locks) mlock(block.bytes.data(), 1 + below(block.bytes.size()));  // past `ulimit -l`, it is just not locked
    check(block);
    require(heap_.release(block.bytes.data()), "a block is the heap's");
    last_freed_bytes_ = block.bytes.size();
    const bool may_be_reused = scenario_.threads > 1 && scenario_.small_arena;
    require(may_be_reused || !heap_.has_guard_pages(block.bytes.data()) || !readable(block.bytes.data()),
            "a freed block is closed");
  }

  static inline std::atomic<int> large_blocks = 0;

  GuardedHeap& heap_;
  const Scenario& scenario_;
  std::minstd_rand random_;
  std::vector<Block> live_;
  std::size_t last_freed_bytes_ = 1;
};

/// The arena takes its share of the limit, and a limit cannot be less than what is in use already.
bool begin_heap(GuardedHeap& heap, const Scenario& scenario) {
  rlimit usual{};
  getrlimit(RLIMIT_AS, &usual);
  rlim_t used_pages = 0;
  std::ifstream("/proc/self/statm") >> used_pages;
  const rlimit small{used_pages * system_page_bytes() + (rlim_t{300} << 20U), usual.rlim_max};
  if (scenario.small_arena) setrlimit(RLIMIT_AS, &small);
  const bool began = scenario.whole_program ? heap.begin_program() : heap.begin_run({});
  setrlimit(RLIMIT_AS, &usual);
  return began;
}

[[noreturn]] void play_scenario(const Scenario& scenario) {
  static GuardedHeap heap;
  require(begin_heap(heap, scenario), "the arena is reserved");
  heap.set_fault_handler(
      [](FaultKind, std::uintptr_t, const BlockRecord&) { require(false, "there is no false alarm"); });
  const FailingCalls failing(scenario.fails_one_in, scenario.steps.size());
  std::vector<std::thread> threads;
  threads.reserve(scenario.threads);
  for (unsigned number = 0; number < scenario.threads; ++number) {
    threads.emplace_back([&, number] {
      HeapModel model(heap, scenario);
      for (const std::uint32_t step : scenario.steps) model.play(step * 2654435761U + number);
      model.finish();
    });
  }
  for (std::thread& thread : threads) thread.join();
  for (unsigned char* page : FailingCalls::strangers()) {
    require(readable(page) && holds_only({page, system_page_bytes()}, FailingCalls::kStrangersByte),
            "a stranger's page in a hole is left alone");
    require(!heap.release(page), "a stranger's page is not taken for a block");
  }
  _exit(0);
}

/// A heap never gives its arena back, so each scenario gets a process.
bool scenario_holds(const Scenario& scenario) {
  const pid_t child = fork();
  if (child == 0) play_scenario(scenario);
  int status = -1;
  return waitpid(child, &status, 0) == child && status == 0;
}

TEST(HeapModel, EveryBlockIsIntactZeroedWhenAskedAndGuardedWithinTheBudget) {
  EXPECT_TRUE(rc::check(
      [](bool whole_program, bool small_arena, bool announces_locks, const std::vector<std::uint32_t>& steps) {
        RC_ASSERT(scenario_holds({whole_program, small_arena, announces_locks, *rc::gen::element(1U, 3U),
                                  *rc::gen::element(0U, 3U, 30U), steps}));
      }));
}

}  // namespace
}  // namespace memprobe::guard

#include "target/worker/heaps/detector_proof.h"

#include <cstdlib>

#include "common/base/cxx_runtime.h"
#include "common/base/errors.h"
#include "target/worker/fault_handler.h"
#include "target/worker/heaps/asan_heap.h"
#include "target/worker/heaps/valgrind_heap.h"

namespace memprobe {
namespace {

constexpr std::size_t kBlockBytes = 4096 + 64;

/// Calls `inspect(source, block)` for a block from each source, and frees it afterwards. The functions are looked up
/// as LibTorch finds them: this executable has a private C++ runtime.
template <typename Inspect, typename AfterFree>
void for_each_source(const Context& context, Inspect inspect, AfterFree after_free) {
  for (const auto& [source, allocate, release] :
       {std::array{"malloc", "malloc", "free"}, std::array{"operator new", "_Znwm", "_ZdlPv"}}) {
    const auto allocate_function = reinterpret_cast<void* (*)(std::size_t)>(runtime_symbol(allocate));
    const auto release_function = reinterpret_cast<void (*)(void*)>(runtime_symbol(release));
    context.heap->operator_runs(true);
    void* block = allocate_function(kBlockBytes);
    context.heap->operator_runs(false);
    inspect(source, static_cast<const char*>(block));
    release_function(block);
    after_free(source, block);
  }
  auto [tensor, storage] = context.torch->allocate(kBlockBytes);
  inspect("tensor storage", static_cast<const char*>(storage));
  tensor.reset();
  after_free("tensor storage", storage);
}

void require(bool worked, const char* what, const char* source) {
  if (!worked)
    throw CannotCheck(Obstacle::detector_failed,
                      std::string("the detector is not working: it missed ") + what + " from " + source);
}

}  // namespace

void prove_heap_watch(const Context& context) {
  auto* caught = read_faults;
  if (context.watch != HeapWatch::guard)
    caught = context.watch == HeapWatch::asan ? asan_catches_read : valgrind_catches_read;
  for (const Placement placement : {Placement::against_next_page, Placement::against_previous_page}) {
    if (!context.heap->begin_run({.placement = placement})) {
      throw CannotCheck(Obstacle::detector_failed,
                        "the guard heap could not reserve 64 MiB of address space; raise ulimit -v");
    }
    const std::ptrdiff_t outside = placement == Placement::against_next_page ? std::ptrdiff_t{kBlockBytes} : -1;
    for_each_source(
        context,
        [&](const char* source, const char* block) {
          require(!caught(block) && caught(block + outside), "a read outside a block", source);
        },
        [&](const char* source, const void* block) { require(caught(block), "a read of a freed block", source); });
    context.heap->end_run();
  }
}

void prove_ledger(const Context& context) {
  std::int64_t without = context.guard->live_bytes();
  std::int64_t with = 0;
  for_each_source(
      context,
      [&](const char* source, const char*) {
        with = context.guard->live_bytes();
        require(with - without >= std::int64_t{kBlockBytes}, "a block", source);
      },
      [&](const char* source, const void*) {
        without = context.guard->live_bytes();
        require(with - without >= std::int64_t{kBlockBytes}, "the release of a block", source);
      });
}

}  // namespace memprobe

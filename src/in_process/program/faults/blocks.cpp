#include "in_process/program/faults/blocks.h"

#include <sys/sysinfo.h>

#include <utility>

#include "in_process/guard/signals.h"
#include "in_process/program/faults/overhead.h"
#include "in_process/program/faults/reports.h"
#include "in_process/program/python/frames.h"
#include "in_process/program/python/interpreter.h"
#include "in_process/program/python/stacks.h"
#include "in_process/program/runtime/address_limit.h"
#include "in_process/program/runtime/process.h"
#include "in_process/program/runtime/sites.h"

namespace memprobe::guard {
namespace {

// A record on the stack would be cleared for each free.
constinit thread_local bool keeps_fault = false;
constinit thread_local std::optional<FaultRecord> pending_fault;
constinit std::atomic<std::uint64_t> placed = 0;

/// Long-lived blocks, such as a data set's tensors or a module's tables, must not use up the slots that later ones
/// need. So each site gets at most a share of the slots that are still spare, which never brings those to zero.
bool earns_guard_pages(const Allocation& allocation, const Site& site) {
  constexpr std::size_t kSharesForBlocks = 8;
  constexpr std::size_t kSharesForLibrary = 4;
  const std::size_t spare = program_heap.spare_slots();
  if (allocation.tensor || allocation.size_bytes > GuardedHeap::kSmallBytes) return site.live_blocks < spare;
  if (site.live_blocks >= spare / kSharesForBlocks) return false;
  // A library that sets itself up has thousands of sites, few of which free anything.
  return site.library_blocks == nullptr || *site.library_blocks < (site.has_freed ? spare : spare / kSharesForLibrary);
}

/// The arena would grant any size, where the system refuses one that it could never back.
bool fits_the_machine(std::size_t size_bytes) {
  constexpr std::size_t kSurelyFitsBytes = std::size_t{256} << 20U;
  if (raised_address_limit && size_bytes >= raised_address_limit->asked.rlim_cur) return false;
  struct sysinfo machine {};
  return size_bytes <= kSurelyFitsBytes ||
         (sysinfo(&machine) == 0 && size_bytes / machine.mem_unit <= machine.totalram + machine.totalswap);
}

Placement next_placement() {
  const ProgramOptions& options = settings->options;
  const bool at_start =
      options.side == Side::random ? mix(mix(options.seed, ++placed), 1) % 2 == 1 : options.side == Side::start;
  return at_start ? Placement::against_previous_page : Placement::against_next_page;
}

void count(const Allocation& allocation, bool has_guard_pages) {
  const bool tensor = allocation.tensor;
  if (!has_guard_pages && !allocation.canary_only) ++program->refused_blocks;
  ProgramState::Count& counter = has_guard_pages
                                     ? (tensor ? program->guarded_tensors : program->guarded_blocks)
                                     : (tensor ? program->canary_only_tensors : program->canary_only_blocks);
  counter.fetch_add(1, std::memory_order_relaxed);
}

[[gnu::noinline]] void report_pending_fault() {
  if (std::optional<FaultRecord> fault = std::exchange(pending_fault, std::nullopt)) report_fault(*fault);
}

/// Unwinding for each of an extension's blocks would cost too much. The calling instruction, the depth of the stack and
/// the innermost line of Python stand for its site.
std::uint64_t kind_of_block(const Allocation& allocation) {
  std::uint64_t kind =
      mix(mix(address_of(allocation.caller), address_of(__builtin_frame_address(0))), allocation.size_bytes);
  if (const void* thread = python_thread()) {
    faults([&] {
      if (PythonFrames frames(thread); frames.advance()) kind = mix(kind, frames.place());
    });
  }
  return mix(kind, 1);
}

/// A thread that has passed over many blocks counts them in batches, and so misses less than a hundredth.
void count_passed_over() {
  constexpr std::uint64_t kBatch = 64;
  static constinit thread_local std::uint64_t own = 0;
  const bool is_early = ++own <= 100 * kBatch;
  if (is_early || own % kBatch == 0)
    program->passed_over_blocks.fetch_add(is_early ? 1 : kBatch, std::memory_order_relaxed);
}

/// Under `--overhead`. Null for a block that is to have guard pages.
void* allocate_if_passed_over(Allocation& allocation) {
  if (allocation.tensor) allocation.trace = {&current_site(nullptr), current_python_stack()};
  const Trace& trace = allocation.trace;
  if (can_afford_guard_pages(allocation.tensor
                                 ? mix(mix(mix(address_of(trace.site), trace.python_stack), allocation.size_bytes), 1)
                                 : kind_of_block(allocation)))
    return nullptr;
  void* block = program_heap.allocate_with_canaries(allocation);
  if (block != nullptr) count_passed_over();
  return block;
}

}  // namespace

void* allocate_guarded(Allocation allocation, LibraryInfo* library) {
  if (!fits_the_machine(allocation.size_bytes)) return nullptr;
  const RecursionGuard guard;
  allocation.placement = proving;
  if (proving) return program_heap.allocate(allocation, nullptr);
  if (void* block = settings->options.overhead_percent != 0 ? allocate_if_passed_over(allocation) : nullptr)
    return block;
  const GuardTimer timer(library);
  allocation.placement = next_placement();
  Trace& trace = allocation.trace;
  trace.site = &current_site(library);
  allocation.canary_only = !earns_guard_pages(allocation, *trace.site);
  if (!allocation.canary_only || allocation.tensor) trace.python_stack = current_python_stack();
  if (allocation.canary_only && allocation.tensor) {
    // All calls of one operator look alike from below, and only some lines keep their tensors.
    trace.site = &site_from_python(*trace.site, trace.python_stack);
    allocation.canary_only = !earns_guard_pages(allocation, *trace.site);
  }
  void* block = program_heap.allocate(allocation, nullptr);
  if (block != nullptr) count(allocation, program_heap.has_guard_pages(block));
  return block;
}

bool release_guarded(void* block, Family family, const void* caller) {
  if (!program_heap.may_hold(block)) return false;
  const bool traced = program_heap.has_guard_pages(block) && !proving;
  bool released = false;
  {
    const RecursionGuard guard;
    const ScopedValue catching(keeps_fault, true);
    std::optional<GuardTimer> timer;
    if (traced) timer.emplace(caller != nullptr ? &library_of(caller) : nullptr);
    released = program_heap.release(block, family, caller,
                                    traced ? Trace{&current_site(nullptr), current_python_stack()} : Trace{});
  }
  if (pending_fault) report_pending_fault();
  return released;
}

void on_heap_fault(FaultKind kind, std::uintptr_t address, const BlockRecord& block) {
  FaultRecord record{.kind = kind, .has_address = true, .address = address, .block = block};
  if (!keeps_fault) return report_fault(record);
  pending_fault = record;
}

void check_live_blocks() {
  if (in_allocator) return;
  const RecursionGuard guard;
  program_heap.check_live_blocks();
}

}  // namespace memprobe::guard

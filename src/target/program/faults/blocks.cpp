#include "target/program/faults/blocks.h"

#include <sys/sysinfo.h>

#include "target/program/faults/reports.h"
#include "target/program/runtime/address_limit.h"
#include "target/program/runtime/process.h"
#include "target/program/runtime/python_stacks.h"
#include "target/program/runtime/sites.h"

namespace memprobe::guard {
namespace {

constinit thread_local FaultRecord* pending_fault = nullptr;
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

}  // namespace

void* allocate_guarded(Allocation allocation, LibraryInfo* library) {
  if (!fits_the_machine(allocation.size_bytes)) return nullptr;
  const RecursionGuard guard;
  allocation.placement = proving;
  if (proving) return program_heap.allocate(allocation, nullptr);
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
  FaultRecord fault;
  bool released = false;
  {
    const RecursionGuard guard;
    const ScopedValue catching(pending_fault, &fault);
    const bool traced = program_heap.has_guard_pages(block) && !proving;
    released = program_heap.release(block, family, caller,
                                    traced ? Trace{&current_site(nullptr), current_python_stack()} : Trace{});
  }
  if (fault.has_address) report_fault(fault);
  return released;
}

void on_heap_fault(FaultKind kind, std::uintptr_t address, const BlockRecord& block) {
  FaultRecord record{.kind = kind, .has_address = true, .address = address, .block = block};
  if (pending_fault == nullptr) return report_fault(record);
  *pending_fault = record;
}

void check_blocks_at_exit() {
  if (in_allocator) return;
  const RecursionGuard guard;
  program_heap.check_live_blocks();
}

}  // namespace memprobe::guard

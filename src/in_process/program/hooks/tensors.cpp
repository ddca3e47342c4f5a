#include "in_process/program/hooks/tensors.h"

#include <unistd.h>

#include <cstdlib>

#include "in_process/guard/proof.h"
#include "in_process/guard/signals.h"
#include "in_process/program/counting/samples.h"
#include "in_process/program/faults/blocks.h"
#include "in_process/program/faults/reports.h"
#include "in_process/program/hooks/autograd.h"
#include "in_process/program/hooks/start.h"
#include "in_process/program/runtime/process.h"
#include "in_process/program/runtime/signal_mask.h"

namespace memprobe::guard {
namespace {

/// NaN as a float of 16, 32 or 64 bits, with a payload that arithmetic does not make by itself. unset.py looks for it.
constexpr std::uint16_t kUnsetMark = 0x7ffa;

/// As `c10::DataPtr` is laid out. The order of the two words in the middle is the C++ library's choice.
struct DataPtr {
  void* data;
  std::array<void*, 2> deleter_and_context;
  std::uint64_t device;

  ~DataPtr() {}  // NOLINT(modernize-use-equals-default): like the real one, it must be returned through memory
};

constinit struct {
  std::atomic<const LibraryInfo*> c10;
  std::atomic<void* (*)(std::size_t)> alloc_cpu;
  std::atomic<void (*)(void*)> free_cpu;
  bool c10_has_started;
  std::atomic<bool> proof_started;
  std::atomic<bool> proof_due;
} libtorch{};

/// Null without LibTorch. Its libraries are never unloaded, as they have unique symbols.
const LibraryInfo* find_c10() {
  if (libtorch.c10 == nullptr) libtorch.c10 = library_with(LibraryRole::c10);
  return libtorch.c10;
}

/// For a call that came from LibTorch, which therefore is loaded.
template <typename Function>
Function* c10_function(std::string_view name) {
  if (find_c10() == nullptr) refresh_libraries();  // a program that was built for gprof keeps our hook to itself
  assert(find_c10() != nullptr);
  return reinterpret_cast<Function*>(find_c10()->image.function(name).begin);
}

/// Goes through LibTorch's own allocator object, since a build might bind `alloc_cpu` directly.
BlockSource tensor_source() {
  static void (*deleter)(void*) = nullptr;
  const auto allocate = [](void* /*context*/, std::size_t size_bytes) -> void* {
    auto* default_allocator = c10_function<void*()>("_ZN3c1022GetDefaultCPUAllocatorEv");
    if (default_allocator == nullptr) return nullptr;
    using Allocate = DataPtr (*)(void*, std::size_t);
    constexpr std::size_t kAllocateSlot = 2;  // of the virtual functions; the destructor takes two
    void* allocator = default_allocator();
    const DataPtr made = (*static_cast<Allocate**>(allocator))[kAllocateSlot](allocator, size_bytes);
    deleter =
        reinterpret_cast<void (*)(void*)>(made.deleter_and_context[made.deleter_and_context[0] == made.data ? 1 : 0]);
    return made.data;
  };
  return {"tensor storage", allocate, [](void* /*context*/, void* block) { deleter(block); }};
}

ProofFailure prove_counts() {
  const auto [from_malloc, from_new] = runtime_sources();
  const ScopedValue planting(proving, std::optional(Placement::against_next_page));
  for (const auto& [source, kind] :
       {std::pair(tensor_source(), BlockKind::tensor), {from_malloc, BlockKind::block}, {from_new, BlockKind::block}}) {
    if (const char* what = prove_counting(source, kind)) return {what, source.name};
  }
  levels.has_begun = true;
  return {};
}

ProofFailure run_proof() {
  if (const char* what = start_watching()) return {what};
  if (counts_bytes()) return prove_counts();
  const OnlyFaultSignals may_fault;
  const auto [from_malloc, from_new] = runtime_sources();
  for (const Placement placement : {Placement::against_next_page, Placement::against_previous_page}) {
    const ScopedValue planting(proving, std::optional(placement));
    for (const BlockSource& source : {tensor_source(), from_malloc, from_new}) {
      if (const char* what = plant_faults(read_faults, source, placement, nullptr)) return {what, source.name};
      if (settings->options.scope == GuardScope::tensors) break;
    }
  }
  return {};
}

void announce(ProofFailure failure) {
  if (failure.what == nullptr) {
    const std::uint64_t position = program->watched_processes++;
    if (position == 0) set_text(program->torch_library, find_c10()->path);
    if (position < program->watched_pids.size()) program->watched_pids[position] = getpid();
  } else if (program->failed_proofs++ == 0) {
    set_text(program->proof_failure, failure.what);
    if (failure.source == nullptr) return;
    append_text(program->proof_failure, " from ");
    append_text(program->proof_failure, failure.source);
  }
}

void* allocate_in_libtorch(std::size_t size_bytes) {
  auto& alloc_cpu = libtorch.alloc_cpu;
  if (alloc_cpu == nullptr) alloc_cpu = c10_function<void*(std::size_t)>("_ZN3c109alloc_cpuEm");
  settle_roles();
  return counts_bytes() ? allocate_counted_tensor(alloc_cpu, size_bytes) : alloc_cpu.load()(size_bytes);
}

void free_in_libtorch(void* block) {
  auto& free_cpu = libtorch.free_cpu;
  if (free_cpu == nullptr) free_cpu = c10_function<void(void*)>("_ZN3c108free_cpuEPv");
  settle_roles();
  if (levels.libtorch_has_own_allocator) count_freed_foreign_tensor(block);
  free_cpu.load()(block);
}

void* allocate_tensor(std::size_t size_bytes) {
  if (program == nullptr || size_bytes == 0 || in_allocator) return nullptr;
  if (!proving) {
    prove_guard_once();
    has_made_a_tensor.store(true, std::memory_order_relaxed);
  }
  void* block =
      under_test && !counts_bytes() ? allocate_guarded({.size_bytes = size_bytes, .tensor = true}, nullptr) : nullptr;
  if (block != nullptr && settings->options.unset && size_bytes % sizeof kUnsetMark == 0)
    std::fill_n(static_cast<std::uint16_t*>(block), size_bytes / sizeof kUnsetMark, kUnsetMark);
  return block;
}

}  // namespace

void prove_guard_once() {
  if (libtorch.proof_started.load(std::memory_order_relaxed) || find_c10() == nullptr ||
      libtorch.proof_started.exchange(true))
    return;
  libtorch.proof_due = false;
  announce(run_proof());
}

void prove_guard_as_library_starts(const LibraryInfo& library) {
  if (libtorch.c10_has_started) prove_guard_once();
  libtorch.c10_has_started = libtorch.c10_has_started || library.role == LibraryRole::c10;
}

void forget_proof_after_fork() { libtorch.proof_due = libtorch.proof_started.exchange(false) || libtorch.proof_due; }

void prove_guard_after_fork() {
  if (libtorch.proof_due.load(std::memory_order_relaxed)) prove_guard_once();
}

#pragma GCC visibility push(default)

/// unset.py calls these two through ctypes.
extern "C" void memprobe_unset_proven() { ++program->unset_processes; }

extern "C" void memprobe_report_unset(std::uintptr_t address, const char* operator_name) {
  FaultRecord record{.kind = FaultKind::unset_use, .has_address = true, .address = address};
  program_heap.find_block(address, record.block);
  report_fault(record, {.operator_name = operator_name});
}

#pragma GCC visibility pop

}  // namespace memprobe::guard

#pragma GCC visibility push(default)

namespace c10 {

/// What the guard heap cannot serve goes to LibTorch's own function, which throws the usual error.
void* alloc_cpu(std::size_t size_bytes) {
  using namespace memprobe::guard;
  if (void* block = allocate_tensor(size_bytes)) return block;
  return allocate_in_libtorch(size_bytes);
}

void free_cpu(void* block) {
  using namespace memprobe::guard;
  if (!release_guarded(block, Family::malloc, nullptr)) free_in_libtorch(block);
}

}  // namespace c10

#pragma GCC visibility pop

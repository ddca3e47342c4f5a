#include "in_process/guard/router.h"

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "common/base/cxx_runtime.h"
#include "in_process/guard/fault_handler.h"
#include "in_process/guard/guarded_heap.h"
#include "in_process/guard/ledger.h"
#include "in_process/guard/proof.h"
#include "memprobe/guard.h"

namespace memprobe::guard {
namespace {

constexpr std::size_t kTensorAlignment = 64;
/// Each guarded block makes every later fork slower.
constexpr int kMaxLoadTimeBlocks = 1024;

// malloc has no argument that could carry this state, and is called before any constructor runs.
constinit GuardedHeap heap;
constinit Ledger ledger;
constinit std::atomic<bool> guarding_tensors = false;
constinit std::atomic<bool> guarding_malloc = false;
constinit std::atomic<std::uint64_t> refused_bytes = 0;
constinit std::atomic<bool (*)(const void*)> is_guarded_caller = nullptr;

struct Loading {
  std::size_t first_new_library;
  int blocks_left;
};

struct ThreadState {
  bool bypass;  ///< the guard heap is calling out, so this thread's allocations are not the operator's
  const char* argument;
  std::uintptr_t being_freed;
  Loading loading;
};
constinit thread_local ThreadState self{};

class Bypass {
 public:
  Bypass() { self.bypass = true; }
  Bypass(const Bypass&) = delete;
  Bypass& operator=(const Bypass&) = delete;
  ~Bypass() { self.bypass = false; }
};

void* allocate_counted(const Allocation& allocation) {
  void* block = ledger.has_room_for(allocation.size_bytes) ? platform_allocate(allocation) : nullptr;
  if (block == nullptr || ledger.add(block, allocation, self.argument)) return block;
  platform_free(block);
  return nullptr;
}

/// A child that an operator forks must not inherit a lock that another thread holds.
void lock_for_fork() {
  pthread_mutex_lock(&heap.mutex());
  pthread_mutex_lock(&ledger.mutex());
}

void unlock_after_fork() {
  pthread_mutex_unlock(&ledger.mutex());
  pthread_mutex_unlock(&heap.mutex());
}

[[gnu::constructor]] void prepare_for_fork() { pthread_atfork(lock_for_fork, unlock_after_fork, unlock_after_fork); }

bool begin_run(const GuardRun& run) {
  refused_bytes = 0;
  guarding_tensors = heap.begin_run(run);
  return guarding_tensors;
}

GuardStats end_run() {
  guarding_malloc = false;
  guarding_tensors = false;
  const Bypass bypass;
  return heap.end_run();
}

void guard_loading(bool on) {
  self.loading = on && heap.begin_run({}) ? Loading{library_at(nullptr), kMaxLoadTimeBlocks} : Loading{};
  if (!on) end_run();
}

bool is_load_time_table(const Allocation& allocation) {
  if (self.loading.blocks_left == 0 || library_at(allocation.caller) < self.loading.first_new_library) return false;
  --self.loading.blocks_left;
  return true;
}

bool is_operators_block(const Allocation& allocation) {
  const auto is_guarded = is_guarded_caller.load();
  return guarding_malloc && (is_guarded == nullptr || is_guarded(allocation.caller));
}

std::uint64_t serial_of(const void* block) {
  BlockRecord record;
  return heap.find_block(address_of(block), record) ? record.serial : 0;
}

void begin_ledger(std::uint64_t max_live_bytes) {
  refused_bytes = 0;
  ledger.begin(max_live_bytes);
}

void visit_ledger(void (*visit)(void*, const LedgerBlock&), void* context) {
  const Bypass bypass;
  ledger.for_each(visit, context);
}

void report_faults_to(int socket) {
  static constexpr HeapQueries kQueries{
      .find_block = [](std::uintptr_t address,
                       BlockRecord& record) { return heap.find_guarding_block(address, record); },
      .open_page = [](std::uintptr_t address, bool writable) { return heap.open_page(address, writable); },
      .address_being_freed = [] { return self.being_freed; },
      .refused_bytes = [] { return refused_bytes.load(); }};
  heap.set_fault_handler(report_heap_fault);
  install_fault_handler(socket, &kQueries);
}

constexpr HeapApi kHeapApi{
    .begin_run = begin_run,
    .in_run = [] { return guarding_tensors.load(); },
    .operator_runs = [](bool on) { guarding_malloc = on && guarding_tensors; },
    .end_run = end_run,
    .allocate_tensor =
        [](std::size_t size_bytes) {
          return allocate({.size_bytes = size_bytes, .alignment_bytes = kTensorAlignment, .tensor = true});
        },
    .set_argument = [](const char* name) { self.argument = name; },
    .refused_bytes = [] { return refused_bytes.load(); },
    .serial_of = serial_of};

}  // namespace

void* allocate(const Allocation& allocation) {
  if (self.bypass) return platform_allocate(allocation);
  const Bypass bypass;
  void* block = nullptr;
  if (allocation.tensor ? guarding_tensors.load() : is_operators_block(allocation) || is_load_time_table(allocation)) {
    block = heap.allocate(allocation, self.argument);
  } else {
    block = ledger.active() ? allocate_counted(allocation) : platform_allocate(allocation);
  }
  if (block == nullptr) {
    refused_bytes = allocation.size_bytes;
    errno = ENOMEM;
  }
  return block;
}

void release(void* block, Family family, const void* caller) {
  if (block == nullptr) return;
  if (self.bypass) return platform_free(block);
  const Bypass bypass;
  const int saved_errno = errno;
  if (!heap.release(block, family, caller)) {
    if (ledger.active()) ledger.remove(block);
    self.being_freed = address_of(block);
    platform_free(block);
    self.being_freed = 0;
  }
  errno = saved_errno;
}

void* reallocate(void* block, std::size_t size_bytes, const void* caller) {
  if (block == nullptr) return allocate({.size_bytes = size_bytes, .caller = caller});
  if (self.bypass) return platform_reallocate(block, size_bytes);
  void* moved = size_bytes == 0 ? nullptr : allocate({.size_bytes = size_bytes, .caller = caller});
  if (moved == nullptr && size_bytes != 0) return nullptr;
  if (moved != nullptr) std::memcpy(moved, block, std::min(size_bytes, usable_size(block)));
  release(block, Family::malloc, caller);
  return moved;
}

void* cxx_runtime_function(const char* name) { return runtime_symbol(name); }

std::size_t usable_size(void* block) {
  if (block == nullptr) return 0;
  const auto size_bytes = self.bypass ? std::nullopt : heap.size_of(block);
  return size_bytes ? *size_bytes : platform_usable_size(block);
}

extern "C" [[gnu::visibility("default")]] const GuardApi memprobe_guard_api{
    .heap = kHeapApi,
    .report_faults_to = report_faults_to,
    .prove = [](const BlockSource* tensors) { return prove_heap(kHeapApi, read_faults, tensors); },
    .guard_loading = guard_loading,
    .guard_only = [](bool (*is_guarded)(const void*)) { is_guarded_caller = is_guarded; },
    .begin_ledger = begin_ledger,
    .trace_ledger = [](bool on) { ledger.trace(on); },
    .live_bytes = [] { return ledger.live_bytes(); },
    .ledger_overhead_bytes = [] { return ledger.overhead_bytes(); },
    .visit_ledger = visit_ledger,
    .platform_malloc = platform_malloc,
};

}  // namespace memprobe::guard

#include "in_process/worker/heaps/asan_heap.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <cstring>
#include <mutex>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "common/base/capture_stack.h"
#include "common/base/errors.h"
#include "common/base/files.h"
#include "in_process/guard/fault_handler.h"
#include "in_process/worker/heaps/tool_heap.h"

namespace memprobe {
namespace {

/// ASan takes larger blocks from fresh pages, and calloc counts on their zeros.
constexpr std::size_t kMaxFilledScratchBytes = 65'536;
constexpr std::size_t kSpareBytes = std::size_t{1} << 20U;
constexpr std::size_t kMaxKnownBlocks = 20'000;

template <typename Function>
Function* asan_function(const char* name) {
  void* found = dlsym(RTLD_DEFAULT, name);
  if (found == nullptr)
    throw CannotCheck(Obstacle::detector_failed, std::string("ASan's runtime was not preloaded: there is no ") + name);
  return reinterpret_cast<Function*>(found);
}

/// The runtime's functions, and what it does not know of a block: its name, and stacks through code without frame
/// pointers.
struct Asan {
  using Address = const volatile void*;
  std::uintptr_t (*report_address)() = asan_function<std::uintptr_t()>("__asan_get_report_address");
  std::size_t (*access_bytes)() = asan_function<std::size_t()>("__asan_get_report_access_size");
  int (*access_writes)() = asan_function<int()>("__asan_get_report_access_type");
  const char* (*description)() = asan_function<const char*()>("__asan_get_report_description");
  std::uintptr_t (*first_poisoned)(std::uintptr_t, std::size_t) =
      asan_function<std::uintptr_t(std::uintptr_t, std::size_t)>("__asan_region_is_poisoned");
  const char* (*locate)(std::uintptr_t, char*, std::size_t, std::uint64_t*, std::uint64_t*) =
      asan_function<const char*(std::uintptr_t, char*, std::size_t, std::uint64_t*, std::uint64_t*)>(
          "__asan_locate_address");
  void (*check_read)(const void*) = asan_function<void(const void*)>("__asan_load1_noabort");
  void (*print_to)(std::intptr_t) = asan_function<void(std::intptr_t)>("__sanitizer_set_report_fd");

  std::mutex mutex;
  std::unordered_map<std::uintptr_t, BlockRecord> blocks;
  std::uint64_t tensors = 0;
  std::atomic<bool> operator_runs = false;
  bool proving = false;
  bool caught = false;
};

// The runtime's hooks have no argument that could carry this state.
Asan* asan = nullptr;
thread_local bool in_asan_hook = false;
thread_local const char* asan_argument = nullptr;

/// Runs `work` on the table of blocks, which allocates too.
template <typename Work>
void with_blocks(Work work) {
  if (std::exchange(in_asan_hook, true)) return;
  {
    const std::scoped_lock lock(asan->mutex);
    work(asan->blocks);
  }
  in_asan_hook = false;
}

void remember_block(Asan::Address block, std::size_t size_bytes, std::uint64_t tensor_serial) {
  with_blocks([&](auto& blocks) {
    if (tensor_serial == 0 && blocks.size() >= kMaxKnownBlocks) return;
    BlockRecord& record = blocks[reinterpret_cast<std::uintptr_t>(block)] = {
        .serial = tensor_serial, .size_bytes = size_bytes, .tensor = tensor_serial != 0};
    if (asan_argument != nullptr) std::strncpy(record.name.data(), asan_argument, record.name.size() - 1);
    if (asan_argument == nullptr && tool_run.asked.trace) capture_stack(record.allocated_at);
  });
}

void on_asan_malloc(Asan::Address block, std::size_t size_bytes) {
  if (!asan->operator_runs || in_asan_hook) return;
  if (size_bytes <= kMaxFilledScratchBytes) std::memset(const_cast<void*>(block), tool_run.asked.fill, size_bytes);
  remember_block(block, size_bytes, 0);
}

void on_asan_free(Asan::Address block) {
  if (!tool_run.active) return;
  with_blocks([&](auto& blocks) {
    const auto known = blocks.find(reinterpret_cast<std::uintptr_t>(block));
    if (known == blocks.end() || known->second.freed_at.depth != 0 || !tool_run.asked.trace) return;
    capture_stack(known->second.freed_at);
  });
}

void* allocate_asan_tensor(std::size_t size_bytes) {
  const std::uint64_t serial = std::atomic_ref(asan->tensors).fetch_add(1) + 1;
  const std::size_t spare = serial == tool_run.asked.spared_serial ? kSpareBytes : 0;
  auto* block = static_cast<char*>(tool_run.allocate_tensor(size_bytes + 2 * spare));
  if (block == nullptr) return nullptr;
  remember_block(block + spare, size_bytes, serial);
  return std::memset(block + spare, tool_run.asked.fill, size_bytes);
}

BlockRecord asan_block_near(std::uintptr_t address) {
  BlockRecord block;
  std::array<char, 48> variable{};
  std::uint64_t start = 0;
  std::uint64_t size_bytes = 0;
  const std::string region = asan->locate(address, variable.data(), variable.size(), &start, &size_bytes);
  if (start == 0) return block;
  if (region != "heap") (region + ":" + variable.data()).copy(block.name.data(), block.name.size() - 1);
  if (const auto known = asan->blocks.find(start);
      known != asan->blocks.end() && known->second.size_bytes == size_bytes)
    block = known->second;
  block.serial = block.tensor ? block.serial : start;
  block.address = start;
  block.size_bytes = size_bytes;
  return block;
}

void on_asan_report(const char* text) {
  if (asan->proving) {
    asan->caught = true;
    return;
  }
  in_asan_hook = true;  // for good: the process ends here
  asan->mutex.lock();
  const std::string_view what = asan->description();
  // For some kinds of report, only the text has the address.
  const char* first_address = std::strstr(text, "0x");
  FaultRecord record{.kind = FaultKind::access, .has_address = true, .address = asan->report_address()};
  if (record.address == 0 && first_address != nullptr) record.address = std::strtoull(first_address, nullptr, 16);
  if (const std::size_t size_bytes = asan->access_bytes(); size_bytes != 0) {
    record.access = asan->access_writes() != 0 ? Access::write : Access::read;
    record.address =
        std::max(record.address, asan->first_poisoned(record.address, std::min<std::size_t>(size_bytes, 64)));
  } else if (what == "double-free" || what == "bad-free") {
    record.kind = FaultKind::invalid_free;
  } else if (what == "alloc-dealloc-mismatch") {
    record.kind = FaultKind::mismatched_free;
  } else if (what == "new-delete-type-mismatch") {
    record.kind = FaultKind::missized_free;
  } else if (what.ends_with("-param-overlap")) {
    record.kind = FaultKind::overlap;
  } else {
    dprintf(STDERR_FILENO, "\n\n\nASan reports %s\n", what.data());
    std::abort();
  }
  record.block = asan_block_near(record.address);
  record.block.freed = what.find("use-after-") != std::string_view::npos || what == "double-free";
  if (!record.block.freed) record.block.freed_at = {};
  report_last_fault(record);
}

bool asan_catches_read(const void* address) {
  const UniqueFd nowhere(open("/dev/null", O_WRONLY | O_CLOEXEC));
  asan->print_to(nowhere.get());
  asan->proving = true;
  asan->caught = false;
  asan->check_read(address);
  asan->proving = false;
  asan->print_to(STDERR_FILENO);
  return asan->caught;
}

}  // namespace

Heap start_asan_heap() {
  static const HeapApi api{
      .begin_run =
          [](const GuardRun& run) {
            with_blocks([](auto& blocks) { blocks.clear(); });
            return tool_run.begin(run);
          },
      .in_run = [] { return tool_run.active.load(); },
      .operator_runs = [](bool on) { asan->operator_runs = on; },
      .end_run = [] { return tool_run.end(); },
      .allocate_tensor = allocate_asan_tensor,
      .set_argument = [](const char* name) { asan_argument = name; },
      .refused_bytes = [] { return tool_run.refused_bytes.load(); },
      .serial_of =
          [](const void* block) {
            std::uint64_t serial = 0;
            with_blocks([&](auto& blocks) { serial = blocks[reinterpret_cast<std::uintptr_t>(block)].serial; });
            return serial;
          },
  };
  asan = new Asan();
  asan_function<void(decltype(&on_asan_report))>("__asan_set_error_report_callback")(on_asan_report);
  asan_function<int(decltype(&on_asan_malloc), decltype(&on_asan_free))>("__sanitizer_install_malloc_and_free_hooks")(
      on_asan_malloc, on_asan_free);
  return {.api = &api, .catches_read = asan_catches_read, .fills = true, .needs_instrumentation = true};
}

}  // namespace memprobe

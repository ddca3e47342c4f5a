// The card's memory: a count that all processes share, and addresses whose pages are touched only for small values.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <map>
#include <mutex>
#include <string>

#include "in_process/simulated_gpu/gpu.h"

namespace memprobe::gpu {
namespace {

/// With expandable segments, each stream reserves more addresses than the card has bytes.
constexpr std::size_t kArenaBytes = std::size_t{8} << 40U;
constexpr std::size_t kMostMovedBytes = 64 << 10;

/// It is mapped from a device, as a real card's memory is, so the reader of holders does not search it.
char* reserve_arena() {
  const int zeros = open("/dev/zero", O_RDONLY | O_CLOEXEC);
  void* pages =
      mmap(nullptr, kArenaBytes + kGranuleBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, zeros, 0);
  if (zeros >= 0) close(zeros);
  return static_cast<char*>(pages);
}

/// This runs before the library that counts the host's memory has started, so it is left out of that.
char* const arena = reserve_arena();

struct Block {
  std::size_t bytes = 0;
  int gpu = 0;
};

using Blocks = std::map<const char*, Block>;

struct Tables {
  std::mutex mutex;
  Blocks on_device;
  Blocks pinned;
};

/// PyTorch frees blocks while the process ends, so it is never destroyed.
Tables& tables() {
  static auto* const kept = new Tables;
  return *kept;
}

const Block* block_around(const Blocks& blocks, const void* address) {
  const auto* at = static_cast<const char*>(address);
  auto after = blocks.upper_bound(at);
  return after != blocks.begin() && at < (--after)->first + after->second.bytes ? &after->second : nullptr;
}

bool is_on_device(const void* address) {
  return arena != MAP_FAILED && address >= arena && address < arena + kArenaBytes + kGranuleBytes;
}

std::size_t in_granules(std::size_t bytes) { return (bytes + kGranuleBytes - 1) / kGranuleBytes * kGranuleBytes; }

bool has_ended(int pid) { return kill(pid, 0) != 0 && errno == ESRCH; }

/// Null when too many processes use the cards.
SimulationState::Process* own_process() {
  const int own = getpid();
  for (SimulationState::Process& process : state().processes) {
    if (process.pid == own) return &process;
  }
  for (SimulationState::Process& process : state().processes) {
    int pid = process.pid;
    if ((pid != 0 && !has_ended(pid)) || !process.pid.compare_exchange_strong(pid, own)) continue;
    for (auto& bytes : process.bytes) bytes = 0;
    return &process;
  }
  return nullptr;
}

std::int64_t used_memory(int gpu) {
  std::int64_t sum = 0;
  for (const SimulationState::Process& process : state().processes) {
    const int pid = process.pid;
    if (pid != 0 && !has_ended(pid)) sum += process.bytes.at(static_cast<std::size_t>(gpu));
  }
  return sum;
}

}  // namespace

bool take_memory(int gpu, std::int64_t bytes) {
  const std::lock_guard lock(tables().mutex);
  SimulationState::Process* own = own_process();
  if (own == nullptr) return not_simulated("so many processes on one card", 0) != 0;
  std::atomic<std::int64_t>& own_bytes = own->bytes.at(static_cast<std::size_t>(gpu));
  if (own_bytes == 0) own_bytes = options().card.context_bytes;
  own_bytes += bytes;
  const std::int64_t used = used_memory(gpu);
  if (used > options().room_bytes) {
    own_bytes -= bytes;
    memprobe_note_fact(kCardWasFull);
    return false;
  }
  for (std::int64_t peak = state().peak_bytes; peak < used && !state().peak_bytes.compare_exchange_weak(peak, used);) {
  }
  return true;
}

void give_memory_back(int gpu, std::int64_t bytes) {
  const std::lock_guard lock(tables().mutex);
  if (SimulationState::Process* own = own_process()) own->bytes.at(static_cast<std::size_t>(gpu)) -= bytes;
}

/// A job that sizes itself by this must see the same card in each run.
std::int64_t free_memory(int gpu) {
  take_memory(gpu, 0);
  return std::max<std::int64_t>(std::min(options().room_bytes, options().card.memory_bytes) - used_memory(gpu), 0);
}

/// As the driver does, it takes the highest gap. PyTorch chooses among equal free blocks by their addresses.
void* take_addresses(std::size_t bytes) {
  if (arena == MAP_FAILED) {
    not_simulated("a card's addresses, for which ulimit -v or vm.overcommit_memory leaves no room");
    return nullptr;
  }
  bytes = in_granules(bytes);
  const std::lock_guard lock(tables().mutex);
  Blocks& blocks = tables().on_device;
  const auto number = [](const char* address) { return reinterpret_cast<std::uintptr_t>(address); };
  std::uintptr_t end = in_granules(number(arena)) + kArenaBytes;
  for (auto block = blocks.rbegin(); block != blocks.rend() && end - number(block->first) - block->second.bytes < bytes;
       ++block)
    end = number(block->first);
  if (end - number(arena) < bytes) {
    not_simulated("so much reserved address space");
    return nullptr;
  }
  char* const start = reinterpret_cast<char*>(end - bytes);
  blocks[start] = {bytes, current_gpu()};
  return start;
}

void drop_pages(void* start, std::size_t bytes) {
  if (is_on_device(start) && madvise(start, bytes, MADV_DONTNEED) != 0) not_simulated("freeing a card's pages");
}

void give_addresses_back(void* block) {
  const std::lock_guard lock(tables().mutex);
  tables().on_device.erase(static_cast<char*>(block));
}

Status allocate(void** block, std::size_t bytes) {
  *block = nullptr;
  if (bytes == 0) return kSuccess;
  if (!take_memory(current_gpu(), static_cast<std::int64_t>(in_granules(std::min(bytes, kArenaBytes)))))
    return kOutOfMemory;
  *block = take_addresses(bytes);
  return *block != nullptr ? kSuccess : kOutOfMemory;
}

Status release(void* block) {
  if (block == nullptr) return kSuccess;
  Block found;
  {
    const std::lock_guard lock(tables().mutex);
    const auto known = tables().on_device.find(static_cast<char*>(block));
    if (known == tables().on_device.end()) return kInvalidValue;
    found = known->second;
  }
  drop_pages(block, found.bytes);
  give_addresses_back(block);
  give_memory_back(found.gpu, static_cast<std::int64_t>(found.bytes));
  return kSuccess;
}

void note_pinned(void* block, std::size_t bytes) {
  const std::lock_guard lock(tables().mutex);
  tables().pinned[static_cast<char*>(block)] = {bytes, current_gpu()};
}

std::size_t forget_pinned(void* block) {
  const std::lock_guard lock(tables().mutex);
  const auto entry = tables().pinned.extract(static_cast<char*>(block));
  return entry ? entry.mapped().bytes : 0;
}

PointerAttributes attributes_of(const void* address) {
  const std::lock_guard lock(tables().mutex);
  if (const Block* block = block_around(tables().on_device, address))
    return {kDeviceMemory, block->gpu, address, nullptr};
  if (const Block* block = block_around(tables().pinned, address)) return {kHostMemory, block->gpu, address, address};
  return {kUnregisteredMemory, -2, nullptr, nullptr};
}

Status copy(void* to, const void* from, std::size_t row_bytes, const Rows& rows) {
  const ReadRule& rule = *memprobe_read_rule();
  const std::size_t bytes = row_bytes * rows.count;
  const auto move = [&] {
    for (std::size_t row = 0; row < rows.count; ++row)
      std::memmove(static_cast<char*>(to) + row * rows.to_pitch, static_cast<const char*>(from) + row * rows.from_pitch,
                   row_bytes);
  };
  if (!is_on_device(to) && !is_on_device(from)) {
    move();
  } else if (is_on_device(to) || rule.kind == ReadRule::copy) {
    if (bytes <= (rule.kind == ReadRule::copy ? kMostBytesOfValues : kMostMovedBytes)) move();
  } else if (rule.kind == ReadRule::count && rows.count == 1 && bytes <= sizeof rule.elements) {
    std::memcpy(to, &rule.elements, bytes);  // the low bytes come first on every machine that has CUDA
  } else if (bytes != 0) {
    std::memset(to, 0, std::min(row_bytes, kMostBytesOfValues));
    const std::string name = *rule.operator_name != 0 ? rule.operator_name : "native code";
    not_simulated(("a kernel's result, which " + name + " reads").c_str());
  }
  return kSuccess;
}

Status fill(void* to, int value, std::size_t bytes) {
  if (bytes <= kMostMovedBytes) std::memset(to, value, bytes);
  return kSuccess;
}

}  // namespace memprobe::gpu

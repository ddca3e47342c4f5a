#include "in_process/program/memory/resident.h"

#include <sys/resource.h>

#include <cstdlib>
#include <cstring>
#include <utility>

#include "in_process/program/memory/counting.h"
#include "in_process/program/memory/mapped_bytes.h"
#include "in_process/program/memory/time_share.h"
#include "in_process/program/runtime/next.h"

namespace memprobe::guard {
namespace {

/// Asking about this much takes some milliseconds, even where nothing was touched.
constexpr std::size_t kMostBytesAskedAbout = std::size_t{64} << 30U;

constinit std::atomic<std::int64_t> unaccounted = 0;
constinit std::atomic<std::int64_t> most_resident = 0;

std::int64_t ask_kernel(AddressRange pages) {
  const std::size_t page_bytes = system_page_bytes();
  std::array<unsigned char, 2048> states{};
  std::int64_t count = 0;
  for (std::uintptr_t at = pages.begin; at < pages.end; at += states.size() * page_bytes) {
    const std::span wanted = std::span(states).first(std::min(states.size(), (pages.end - at) / page_bytes));
    if (next().mincore(bytes_at(at), wanted.size() * page_bytes, wanted.data()) != 0) break;
    // Most of a reserve is untouched, and comparing is many times faster than counting.
    if (wanted[0] == 0 && std::memcmp(wanted.data(), wanted.data() + 1, wanted.size() - 1) == 0) continue;
    for (const unsigned char state : wanted) count += state & 1U;
  }
  return count * static_cast<std::int64_t>(page_bytes);
}

bool kernel_tells_touched_pages() {
  void* fresh = map_pages(system_page_bytes());
  if (fresh == nullptr) return false;
  const bool tells = ask_kernel({address_of(fresh), address_of(fresh) + system_page_bytes()}) == 0;
  unmap_pages(fresh, system_page_bytes());
  return tells;
}

/// What malloc has taken from the system, or 0 if only another allocator than the one in use would tell.
std::int64_t malloc_heap_bytes() {
  const auto statistics = next().malloc_statistics;
  if (statistics == nullptr || &library_of(reinterpret_cast<const void*>(statistics)) != &library_of(platform_malloc()))
    return 0;
  const MallocStatistics heap = statistics();
  return static_cast<std::int64_t>(heap.heap_bytes + heap.mapped_bytes);
}

}  // namespace

std::int64_t own_resident_bytes() {
  std::array<char, 128> text{};
  const bool known = read_small_file("/proc/self/statm", text);
  char* rest = text.data();
  std::array<std::int64_t, 3> pages{};  // mapped, resident, and backed by a file
  for (std::int64_t& count : pages) count = std::strtoll(rest, &rest, 10);
  const std::int64_t bytes = known ? (pages[1] - pages[2]) * static_cast<std::int64_t>(system_page_bytes()) : -1;
  if (bytes > most_resident) most_resident = bytes;
  return bytes;
}

std::int64_t most_own_resident_bytes() { return most_resident; }

std::int64_t status_bytes(const char* key) {
  std::array<char, 4096> text{};
  const char* line = read_small_file("/proc/self/status", text) ? std::strstr(text.data(), key) : nullptr;
  return line == nullptr ? 0 : 1024 * std::strtoll(line + std::strlen(key), nullptr, 10);
}

std::int64_t touched_bytes(AddressRange pages) {
  static constinit std::atomic<int> kernel_tells = -1;
  if (!next_functions || pages.begin >= pages.end) return 0;
  if (kernel_tells < 0) kernel_tells = kernel_tells_touched_pages() ? 1 : 0;
  return kernel_tells == 0 ? 0 : ask_kernel({pages.begin, pages.begin + std::min(pages.size(), kMostBytesAskedAbout)});
}

std::int64_t page_faults() {
  rusage used{};
  return getrusage(RUSAGE_SELF, &used) == 0 ? used.ru_minflt + used.ru_majflt : now_nanoseconds();
}

std::int64_t unaccounted_bytes() { return unaccounted; }

void look_at_pages() {
  constexpr std::int64_t kLeastRiseBytes = 2 << 20;
  static constinit std::atomic<pid_t> under_way_in = 0;  // a flag would stay set in a forked child
  static constinit TimeShare share(250);
  static constinit std::int64_t faults_then = 0;
  static constinit std::int64_t resident_then = 0;
  if (under_way_in.exchange(own_pid) == own_pid) return;
  share.run_if_due([] {
    if (const std::int64_t faults = page_faults(); std::exchange(faults_then, faults) == faults) return;
    const std::int64_t resident_bytes = own_resident_bytes();
    const bool has_grown = resident_bytes >= resident_then + kLeastRiseBytes;
    const std::int64_t heap_bytes = has_grown && !libtorch_has_own_allocator ? malloc_heap_bytes() : 0;
    const Lock lock(history_mutex());
    recount_mappings(has_grown ? MappingSize::piece : MappingSize::pool);
    if (has_grown || 2 * resident_bytes < resident_then) resident_then = resident_bytes;
    const std::int64_t unfilled_bytes = has_grown ? count_unfilled_samples() : 0;
    if (heap_bytes != 0) unaccounted = resident_bytes - heap_bytes + unfilled_bytes - touched_private_bytes();
  });
  under_way_in = 0;
}

}  // namespace memprobe::guard

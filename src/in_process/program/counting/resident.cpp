#include "in_process/program/counting/resident.h"

#include <sys/resource.h>

#include <cstdlib>
#include <cstring>
#include <utility>

#include "in_process/program/counting/mapped_bytes.h"
#include "in_process/program/counting/samples.h"
#include "in_process/program/runtime/next.h"

namespace memprobe::guard {
namespace {

constexpr std::int64_t kLeastRiseBytes = 2 << 20;
/// Asking about this much takes some milliseconds, even where nothing was touched.
constexpr std::size_t kMostBytesAskedAbout = std::size_t{64} << 30U;

enum class Answer : std::uint8_t { unknown, no, yes };

constinit struct {
  std::atomic<std::int64_t> unaccounted_bytes;
  std::atomic<std::int64_t> most_resident_bytes;
  std::atomic<Answer> kernel_tells_touched_pages;
  std::atomic<pid_t> look_under_way_in;  ///< a flag would stay set in a forked child
  // The thread that is looking owns these.
  TimeShare<250> time_for_looks;
  std::int64_t faults_then;
  std::int64_t resident_bytes_then;
  std::int64_t unfilled_bytes_then;
  unsigned rises_without_news;
} paging{};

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

/// Returns an estimate of what has not been touched of all live blocks.
std::int64_t count_unfilled_samples(Counts& counts) {
  std::int64_t all = 0;
  clear_bytes_of(counts, BlockKind::unfilled);
  clear_bytes_of(counts, BlockKind::unfilled_tensor);
  look_at_samples(counts, [&](const Sample& sample, std::int64_t bytes) {
    const std::size_t page_bytes = system_page_bytes();
    const AddressRange pages{align_up(sample.address, page_bytes),
                             align_down(sample.address + sample.size, page_bytes)};
    if (sample.kind == BlockKind::device_tensor || pages.begin >= pages.end) return;
    const double filled = static_cast<double>(touched_bytes(pages)) / static_cast<double>(pages.size());
    const auto unfilled = static_cast<std::int64_t>(static_cast<double>(bytes) * (1 - filled));
    const BlockKind kind = sample.kind == BlockKind::tensor ? BlockKind::unfilled_tensor : BlockKind::unfilled;
    if (sample.size > kMostPieceBytes) add_bytes_beside(counts, sample.site, kind, unfilled);
    all += unfilled;
  });
  return all;
}

std::int64_t touched_private_bytes(Counts& counts) {
  std::int64_t bytes = 0;
  for (const Mapped& one : counts.mappings()) bytes += one.is_private ? one.touched : 0;
  return bytes;
}

/// This holds up a server's request for milliseconds. So while it finds no news, most rises are passed over.
void account_for(std::int64_t resident_bytes) {
  constexpr unsigned kRisesPerQuietLook = 8;
  const unsigned quiet = paging.rises_without_news++;
  if (quiet > kRisesPerQuietLook && quiet % kRisesPerQuietLook != 0 && !finds_peak()) return;
  const std::int64_t heap_bytes = levels.libtorch_has_own_allocator ? 0 : malloc_heap_bytes();
  const std::int64_t earlier = paging.unaccounted_bytes;
  with_counts([&](Counts& counts) {
    const std::int64_t unfilled_bytes = count_unfilled_samples(counts);
    if (heap_bytes != 0)
      paging.unaccounted_bytes = resident_bytes - heap_bytes + unfilled_bytes - touched_private_bytes(counts);
    const std::int64_t filled_bytes = std::exchange(paging.unfilled_bytes_then, unfilled_bytes) - unfilled_bytes;
    if (std::max(paging.unaccounted_bytes - earlier, filled_bytes) >= kLeastRiseBytes / 2)
      paging.rises_without_news = 0;
  });
}

}  // namespace

std::int64_t own_resident_bytes() {
  std::array<char, 128> text{};
  const bool known = read_small_file("/proc/self/statm", text);
  char* rest = text.data();
  std::array<std::int64_t, 3> pages{};  // mapped, resident, and backed by a file
  for (std::int64_t& count : pages) count = std::strtoll(rest, &rest, 10);
  const std::int64_t bytes = known ? (pages[1] - pages[2]) * static_cast<std::int64_t>(system_page_bytes()) : -1;
  if (bytes > paging.most_resident_bytes) paging.most_resident_bytes = bytes;
  return bytes;
}

ResidentStatus resident_status() {
  std::array<char, 4096> text{};
  const bool was_read = read_small_file("/proc/self/status", text);
  const auto bytes_after = [&](const char* key) {
    const char* line = was_read ? std::strstr(text.data(), key) : nullptr;
    return line == nullptr ? 0 : 1024 * std::int64_t{std::strtoll(line + std::strlen(key), nullptr, 10)};
  };
  const std::int64_t highest_bytes = bytes_after("VmHWM:");
  return {highest_bytes, std::max(paging.most_resident_bytes.load(), highest_bytes - bytes_after("RssFile:"))};
}

std::int64_t touched_bytes(AddressRange pages) {
  if (!next_functions || pages.begin >= pages.end) return 0;
  std::atomic<Answer>& tells = paging.kernel_tells_touched_pages;
  if (tells == Answer::unknown) tells = kernel_tells_touched_pages() ? Answer::yes : Answer::no;
  return tells == Answer::no ? 0
                             : ask_kernel({pages.begin, pages.begin + std::min(pages.size(), kMostBytesAskedAbout)});
}

std::int64_t page_faults() {
  rusage used{};
  return getrusage(RUSAGE_SELF, &used) == 0 ? used.ru_minflt + used.ru_majflt : now_nanoseconds();
}

std::int64_t unaccounted_bytes() { return paging.unaccounted_bytes; }

void look_at_pages() {
  if (paging.look_under_way_in.exchange(own_pid) == own_pid) return;
  paging.time_for_looks.run_if_due([] {
    if (const std::int64_t faults = page_faults(); std::exchange(paging.faults_then, faults) == faults) return;
    const std::int64_t resident_bytes = own_resident_bytes();
    const bool has_grown = resident_bytes >= paging.resident_bytes_then + kLeastRiseBytes;
    if (has_grown || 2 * resident_bytes < paging.resident_bytes_then) paging.resident_bytes_then = resident_bytes;
    with_counts([&](Counts& counts) { recount_mappings(counts, has_grown ? MappingSize::piece : MappingSize::pool); });
    if (has_grown) account_for(resident_bytes);
  });
  paging.look_under_way_in = 0;
}

}  // namespace memprobe::guard

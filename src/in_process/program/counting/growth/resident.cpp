#include "in_process/program/counting/growth/resident.h"

#include <utility>

#include "in_process/program/counting/malloc_heap.h"
#include "in_process/program/counting/mapping_table.h"
#include "in_process/program/counting/pages.h"
#include "in_process/program/counting/samples.h"

namespace memprobe::guard {
namespace {

constexpr std::int64_t kLeastRiseBytes = 2 << 20;

constinit struct {
  std::atomic<std::int64_t> unaccounted_bytes;
  std::atomic<pid_t> look_under_way_in;  ///< a flag would stay set in a forked child
  // The thread that is looking owns these.
  TimeShare<250> time_for_looks;
  std::int64_t faults_then;
  std::int64_t resident_bytes_then;
  std::int64_t unfilled_bytes_then;
  unsigned rises_without_news;
} paging{};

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
  for (const Mapped& one : counts.mappings()) {
    if (one.backing != Backing::shared_memory)
      bytes += one.use.touched - (one.backing == Backing::file_in_memory ? one.use.clean : 0);
  }
  return bytes;
}

/// This holds up a server's request for milliseconds. So while it finds no news, most rises are passed over.
void account_for(std::int64_t resident_bytes) {
  constexpr unsigned kRisesPerQuietLook = 8;
  const unsigned quiet = paging.rises_without_news++;
  if (quiet > kRisesPerQuietLook && quiet % kRisesPerQuietLook != 0) return;
  const MallocStatistics heap = levels.libtorch_has_own_allocator ? MallocStatistics{} : malloc_statistics();
  const auto heap_bytes = static_cast<std::int64_t>(heap.heap_bytes + heap.mapped_bytes);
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

std::int64_t unaccounted_bytes() { return paging.unaccounted_bytes; }

void look_at_pages() {
  if (paging.look_under_way_in.exchange(own_pid) == own_pid) return;
  paging.time_for_looks.run_if_due([] {
    if (const std::int64_t faults = page_faults(); std::exchange(paging.faults_then, faults) == faults) return;
    const std::int64_t resident_bytes = own_resident_bytes();
    const bool has_grown = resident_bytes >= paging.resident_bytes_then + kLeastRiseBytes;
    if (has_grown || 2 * resident_bytes < paging.resident_bytes_then) paging.resident_bytes_then = resident_bytes;
    with_counts([&](Counts& counts) {
      recount_mappings(counts, has_grown ? MappingSize::piece : MappingSize::pool);
      if (has_grown) counts.time_for_files.run_if_due(true, [&] { recount_files(counts); });
    });
    if (has_grown) account_for(resident_bytes);
  });
  paging.look_under_way_in = 0;
}

}  // namespace memprobe::guard

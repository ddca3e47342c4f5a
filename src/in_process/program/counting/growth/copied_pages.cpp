#include "in_process/program/counting/growth/copied_pages.h"

#include "in_process/program/counting/pages.h"
#include "in_process/program/counting/samples.h"
#include "in_process/program/counting/sites.h"

namespace memprobe::guard {
namespace {

/// The kernel takes a while for each page, so it is asked about evenly spaced pieces. A free-threaded Python fills its
/// one large pool from the start, and a child may be the first to touch the pages beyond.
void count_copied_arenas(Counts& counts, PageMap& page_map) {
  constexpr std::size_t kPieceBytes = 65'536;
  constexpr std::size_t kMostPieces = 256;
  const auto inherited = [](const Mapped& one) {
    const bool holds_objects = one.block.maker == Maker::python_pool && one.block.fork_depth < levels.fork_depth;
    const auto bytes = static_cast<std::size_t>(holds_objects ? one.touched_there : 0);
    return AddressRange{one.block.address, one.block.address + std::min(bytes, one.block.size)};
  };
  std::size_t bytes = 0;
  for (const Mapped& one : counts.mappings()) bytes += inherited(one).size();
  const std::size_t one_in = bytes / kPieceBytes / kMostPieces | 1U;
  std::size_t pieces = 0;
  for (const Mapped& one : counts.mappings()) {
    const AddressRange pages = inherited(one);
    for (std::uintptr_t at = pages.begin; at < pages.end; at += kPieceBytes) {
      if (pieces++ % one_in != 0) continue;
      const std::int64_t unshared = page_map.use_of({at, std::min(at + kPieceBytes, pages.end)}).unshared_bytes;
      add_bytes_beside(counts, one.block.site, BlockKind::copied, unshared * static_cast<std::int64_t>(one_in));
    }
  }
}

/// The first page of a small block stands for all of it.
void count_copied_samples(Counts& counts, PageMap& page_map) {
  look_at_samples(counts, [&](const Sample& sample, std::int64_t bytes) {
    if (sample.kind == BlockKind::block && sample.size <= system_page_bytes() &&
        sample.fork_depth < levels.fork_depth &&
        page_map.use_of({sample.address, sample.address + 1}).unshared_bytes != 0)
      add_bytes_beside(counts, sample.site, BlockKind::copied, bytes);
  });
}

}  // namespace

void count_copied_pages(Counts& counts) {
  if (levels.fork_depth == 0) return;
  counts.time_for_copies.run_if_due([&] {
    PageMap page_map;
    clear_bytes_of(counts, BlockKind::copied);
    count_copied_arenas(counts, page_map);
    count_copied_samples(counts, page_map);
  });
}

}  // namespace memprobe::guard

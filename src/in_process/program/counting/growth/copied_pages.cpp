#include "in_process/program/counting/growth/copied_pages.h"

#include <fcntl.h>
#include <unistd.h>

#include "in_process/program/counting/samples.h"
#include "in_process/program/counting/sites.h"

namespace memprobe::guard {
namespace {

/// The bytes of the range's pages that no other process maps.
std::int64_t unshared_bytes(int page_map, AddressRange range) {
  constexpr std::uint64_t kMappedOnce = std::uint64_t{1} << 56U;
  const std::size_t page_bytes = system_page_bytes();
  const std::uintptr_t end = align_up(range.end, page_bytes) / page_bytes;
  std::array<std::uint64_t, 256> entries{};
  std::int64_t pages = 0;
  for (std::uintptr_t page = range.begin / page_bytes; page < end; page += entries.size()) {
    const std::span wanted = std::span(entries).first(std::min(entries.size(), end - page));
    const auto bytes = static_cast<ssize_t>(wanted.size_bytes());
    if (pread(page_map, wanted.data(), wanted.size_bytes(), static_cast<off_t>(page * sizeof entries[0])) != bytes)
      break;
    pages += std::ranges::count_if(wanted, [](std::uint64_t entry) { return (entry & kMappedOnce) != 0; });
  }
  return pages * static_cast<std::int64_t>(page_bytes);
}

/// The kernel takes a while for each page, so it is asked about evenly spaced pieces. A free-threaded Python fills its
/// one large pool from the start, and a child may be the first to touch the pages beyond.
void count_copied_arenas(Counts& counts, int page_map) {
  constexpr std::size_t kPieceBytes = 65'536;
  constexpr std::size_t kMostPieces = 256;
  const auto inherited = [](const Mapped& one) {
    const bool holds_objects =
        one.block.maker == Maker::python_pool && one.is_private && one.block.fork_depth < levels.fork_depth;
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
      const std::int64_t unshared = unshared_bytes(page_map, {at, std::min(at + kPieceBytes, pages.end)});
      add_bytes_beside(counts, one.block.site, BlockKind::copied, unshared * static_cast<std::int64_t>(one_in));
    }
  }
}

/// The first page of a small block stands for all of it.
void count_copied_samples(Counts& counts, int page_map) {
  look_at_samples(counts, [&](const Sample& sample, std::int64_t bytes) {
    if (sample.kind == BlockKind::block && sample.size <= system_page_bytes() &&
        sample.fork_depth < levels.fork_depth && unshared_bytes(page_map, {sample.address, sample.address + 1}) != 0)
      add_bytes_beside(counts, sample.site, BlockKind::copied, bytes);
  });
}

}  // namespace

void count_copied_pages(Counts& counts) {
  if (levels.fork_depth == 0) return;
  counts.time_for_copies.run_if_due([&] {
    const int page_map = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    if (page_map < 0) return;
    clear_bytes_of(counts, BlockKind::copied);
    count_copied_arenas(counts, page_map);
    count_copied_samples(counts, page_map);
    close(page_map);
  });
}

}  // namespace memprobe::guard

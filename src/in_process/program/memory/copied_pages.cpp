#include "in_process/program/memory/copied_pages.h"

#include <fcntl.h>
#include <unistd.h>

#include "in_process/program/memory/counting.h"
#include "in_process/program/memory/mapped_bytes.h"
#include "in_process/program/memory/time_share.h"

namespace memprobe::guard {

PageMap::PageMap() : file_(open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC)) {}

PageMap::~PageMap() {
  if (is_open()) close(file_);
}

std::int64_t PageMap::unshared_bytes(AddressRange range) const {
  constexpr std::uint64_t kMappedOnce = std::uint64_t{1} << 56U;
  const std::size_t page_bytes = system_page_bytes();
  const std::uintptr_t end = align_up(range.end, page_bytes) / page_bytes;
  std::array<std::uint64_t, 256> entries{};
  std::int64_t pages = 0;
  for (std::uintptr_t page = range.begin / page_bytes; page < end; page += entries.size()) {
    const std::span wanted = std::span(entries).first(std::min(entries.size(), end - page));
    const auto bytes = static_cast<ssize_t>(wanted.size_bytes());
    if (pread(file_, wanted.data(), wanted.size_bytes(), static_cast<off_t>(page * sizeof entries[0])) != bytes) break;
    pages += std::ranges::count_if(wanted, [](std::uint64_t entry) { return (entry & kMappedOnce) != 0; });
  }
  return pages * static_cast<std::int64_t>(page_bytes);
}

void count_copied_pages() {
  static constinit TimeShare share(250);
  if (fork_depth == 0) return;
  share.run_if_due([] {
    const PageMap page_map;
    if (!page_map.is_open()) return;
    clear_bytes_of(BlockKind::copied);
    count_copied_arenas(page_map);
    count_copied_samples(page_map);
  });
}

}  // namespace memprobe::guard

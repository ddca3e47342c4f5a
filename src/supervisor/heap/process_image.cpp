#include "supervisor/heap/process_image.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cinttypes>

#include "common/base/text.h"

namespace memprobe::heap {

ProcessImage::ProcessImage(pid_t pid, const UniqueFd& memory) : pid_(pid), memory_(memory.get()) {
  for (const std::string& line : split(read_file(fmt::format("/proc/{}/maps", pid)).value_or(""), '\n')) {
    Address begin = 0;
    Address end = 0;
    std::array<char, 5> access{};
    if (std::sscanf(line.c_str(), "%" SCNx64 "-%" SCNx64 " %4s", &begin, &end, access.data()) == 3 &&
        (access[3] == 's' || line.find(" /dev/") != std::string::npos))
      avoided_.push_back({begin, end - begin});
  }
}

bool ProcessImage::read(Address address, std::span<std::byte> into) const {
  const auto next = std::ranges::partition_point(avoided_, [&](Extent one) { return one.end() <= address; });
  if (address > INT64_MAX || (next != avoided_.end() && next->begin < address + into.size())) return false;
  return TEMP_FAILURE_RETRY(pread(memory_, into.data(), into.size(), static_cast<off_t>(address))) == std::ssize(into);
}

/// Reading a page that was never touched would make the kernel call it resident.
std::vector<Extent> ProcessImage::touched_parts(Extent reserve) const {
  constexpr std::uint64_t kPresentOrSwapped = std::uint64_t{3} << 62U;
  const UniqueFd page_map(open(fmt::format("/proc/{}/pagemap", pid_).c_str(), O_RDONLY | O_CLOEXEC));
  if (!page_map) return {reserve};
  std::vector<Extent> parts;
  std::array<std::uint64_t, 4096> entries{};
  for (Address at = reserve.begin; at < reserve.end();) {
    const ssize_t bytes =
        pread(page_map.get(), entries.data(), sizeof entries, static_cast<off_t>(at / page_bytes() * sizeof at));
    if (bytes != sizeof entries) break;
    for (const std::uint64_t entry : entries) {
      if ((entry & kPresentOrSwapped) != 0 && at < reserve.end()) {
        if (parts.empty() || parts.back().end() != at) parts.push_back({at, 0});
        parts.back().size += page_bytes();
      }
      at += page_bytes();
    }
  }
  return parts;
}

}  // namespace memprobe::heap

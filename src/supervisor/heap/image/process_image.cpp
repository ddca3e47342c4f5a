#include "supervisor/heap/image/process_image.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cinttypes>

#include "common/base/text.h"

namespace memprobe::heap {
namespace {

/// Adds the page that this entry of /proc/PID/pagemap describes.
void add_page(Address page, std::uint64_t entry, std::vector<TouchedPages>& parts) {
  enum Bit : std::uint8_t { exclusive = 56, of_file = 61, swapped = 62, present = 63 };
  const auto has = [&](Bit bit) { return (entry >> bit & 1U) != 0; };
  if (!has(present) && !has(swapped)) return;
  const TouchedPages next{{page, 0}, has(present), has(of_file), has(present) && !has(exclusive)};
  const auto state_of = [](const TouchedPages& one) {
    return std::tuple(one.end(), one.is_resident, one.is_of_file, one.is_shared);
  };
  if (parts.empty() || state_of(parts.back()) != state_of(next)) parts.push_back(next);
  parts.back().size += page_bytes();
}

}  // namespace

ProcessImage::ProcessImage(pid_t pid, const UniqueFd& memory)
    : pid_(pid),
      memory_(memory.get()),
      page_map_(open(fmt::format("/proc/{}/pagemap", pid).c_str(), O_RDONLY | O_CLOEXEC)) {
  for (const std::string& line : split(read_file(fmt::format("/proc/{}/maps", pid)).value_or(""), '\n')) {
    Region region;
    Address end = 0;
    std::array<char, 5> access{};
    std::uint64_t inode = 0;
    int name_at = 0;
    // NOLINTNEXTLINE(cert-err34-c): the kernel writes these numbers
    if (std::sscanf(line.c_str(), "%" SCNx64 "-%" SCNx64 " %4s %" SCNx64 " %*s %" SCNu64 " %n", &region.begin, &end,
                    access.data(), &region.file_offset, &inode, &name_at) != 5)
      continue;
    region.size = end - region.begin;
    region.file = line.substr(static_cast<std::size_t>(name_at));
    region.backing = backing_of(region.file);
    if (region.backing == Backing::file) inodes_[region.begin] = inode;
    region.is_writable = access[1] == 'w';
    if (access[3] == 's' || region.backing == Backing::device) avoided_.push_back(region);
    // The map may change between two reads of its text.
    if (access[0] == 'r' && (regions_.empty() || regions_.back().end() <= region.begin))
      regions_.push_back(std::move(region));
  }
}

/// `process_vm_readv` would be faster, but it pins pages, and so makes a forked process copy all that it shares.
bool ProcessImage::read_in_process(Address address, std::span<std::byte> into) const {
  return TEMP_FAILURE_RETRY(pread(memory_, into.data(), into.size(), static_cast<off_t>(address))) == std::ssize(into);
}

/// Its path may lead elsewhere by now, so nothing is opened for reading until it has proved to be the mapped file.
UniqueFd ProcessImage::open_file_of(const Region& region) const {
  const UniqueFd place(open(fmt::format("/proc/{}/root{}", pid_, region.file).c_str(), O_PATH | O_CLOEXEC));
  struct stat status {};
  if (fstat(place.get(), &status) != 0 || !S_ISREG(status.st_mode) || status.st_ino != inodes_.at(region.begin))
    return {};
  return UniqueFd(open(fmt::format("/proc/self/fd/{}", place.get()).c_str(), O_RDONLY | O_CLOEXEC));
}

/// The pages of a file that the process has not touched are read from the file, or they would become resident in it.
bool ProcessImage::read(Address address, std::span<std::byte> into) const {
  const Extent wanted{address, into.size()};
  const auto next = from_address(avoided_, address);
  if (address > INT64_MAX || (!next.empty() && next[0].begin < wanted.end())) return false;
  const Region* region = extent_at(regions_, address);
  if (region == nullptr || region->backing != Backing::file) return read_in_process(address, into);
  if (wanted.end() > region->end()) {
    const std::size_t within = region->end() - address;
    return read(address, into.first(within)) && read(region->end(), into.subspan(within));
  }
  const std::vector<TouchedPages> touched =
      touched_parts({address - address % page_bytes(), wanted.size + address % page_bytes()});
  std::uint64_t touched_bytes = 0;
  visit_overlaps(touched, wanted, [&](const TouchedPages&, Extent part) { touched_bytes += part.size; });
  const UniqueFd file = touched_bytes == wanted.size ? UniqueFd() : open_file_of(*region);
  const auto offset = static_cast<off_t>(region->file_offset + address - region->begin);
  if (!file || pread(file.get(), into.data(), into.size(), offset) != std::ssize(into))
    return read_in_process(address, into);
  bool has_all = true;
  visit_overlaps(touched, wanted, [&](const TouchedPages&, Extent part) {
    has_all = has_all && read_in_process(part.begin, into.subspan(part.begin - address, part.size));
  });
  return has_all;
}

/// Reading a page that was never touched would make the kernel call it resident.
std::vector<TouchedPages> ProcessImage::touched_parts(Extent extent) const {
  if (!page_map_) {
    const Region* region = extent_at(regions_, extent.begin);
    return {{extent, true, region != nullptr && region->backing != Backing::anonymous}};
  }
  std::vector<TouchedPages> parts;
  std::vector<std::uint64_t> room(std::min<std::uint64_t>(extent.size / page_bytes() + 1, 4096));
  for (Address page = extent.begin; page < extent.end();) {
    const auto entries = std::span(room).first(std::min(room.size(), (extent.end() - page - 1) / page_bytes() + 1));
    const auto offset = static_cast<off_t>(page / page_bytes() * sizeof page);
    if (pread(page_map_.get(), entries.data(), entries.size_bytes(), offset) != std::ssize(std::as_bytes(entries)))
      break;
    for (const std::uint64_t entry : entries) add_page(std::exchange(page, page + page_bytes()), entry, parts);
  }
  return parts;
}

}  // namespace memprobe::heap

#include "in_process/program/counting/pages.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "in_process/program/runtime/next.h"
#include "in_process/program/runtime/process.h"

namespace memprobe::guard {
namespace {

/// Asking about this much takes some milliseconds, even where nothing was touched.
constexpr std::size_t kMostBytesAskedAbout = std::size_t{64} << 30U;

enum class Answer : std::uint8_t { unknown, no, yes };

constinit std::atomic<Answer> tells_touched_pages{};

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

}  // namespace

std::int64_t own_resident_bytes() {
  std::array<char, 128> text{};
  const bool known = read_small_file("/proc/self/statm", text);
  char* rest = text.data();
  std::array<std::int64_t, 3> pages{};  // mapped, resident, and backed by a file
  for (std::int64_t& count : pages) count = std::strtoll(rest, &rest, 10);
  return known ? (pages[1] - pages[2]) * static_cast<std::int64_t>(system_page_bytes()) : -1;
}

/// gVisor gives only the sum.
ResidentStatus resident_status() {
  std::array<char, 4096> text{};
  const bool was_read = read_small_file("/proc/self/status", text);
  const auto bytes_after = [&](const char* key) {
    const char* line = was_read ? std::strstr(text.data(), key) : nullptr;
    return line == nullptr ? 0 : 1024 * std::int64_t{std::strtoll(line + std::strlen(key), nullptr, 10)};
  };
  const std::int64_t shared_bytes = bytes_after("RssShmem:");
  const std::int64_t file_bytes = bytes_after("RssFile:");
  return {bytes_after("VmHWM:"), bytes_after("VmRSS:") - shared_bytes - file_bytes, shared_bytes, file_bytes,
          bytes_after("VmStk:")};
}

std::int64_t touched_bytes(AddressRange pages) {
  if (!next_functions || pages.begin >= pages.end) return 0;
  if (tells_touched_pages == Answer::unknown)
    tells_touched_pages = kernel_tells_touched_pages() ? Answer::yes : Answer::no;
  if (tells_touched_pages == Answer::no) return 0;
  return ask_kernel({pages.begin, pages.begin + std::min(pages.size(), kMostBytesAskedAbout)});
}

std::int64_t page_faults() {
  rusage used{};
  return getrusage(RUSAGE_SELF, &used) == 0 ? used.ru_minflt + used.ru_majflt : now_nanoseconds();
}

PageMap::~PageMap() {
  if (file_ >= 0) close(file_);
}

/// The kernel's Documentation/admin-guide/mm/pagemap.rst has the bits.
PageUse PageMap::use_of(AddressRange range) {
  constexpr std::uint64_t kPresentOrSwapped = std::uint64_t{3} << 62U;
  constexpr std::uint64_t kOfFile = std::uint64_t{1} << 61U;
  constexpr std::uint64_t kMappedOnce = std::uint64_t{1} << 56U;
  if (file_ < 0) file_ = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  const std::size_t page_bytes = system_page_bytes();
  const std::uintptr_t end = align_up(std::min(range.end, range.begin + kMostBytesAskedAbout), page_bytes) / page_bytes;
  std::array<std::uint64_t, 512> entries{};
  PageUse use{};
  for (std::uintptr_t page = range.begin / page_bytes; file_ >= 0 && page < end; page += entries.size()) {
    const std::span wanted = std::span(entries).first(std::min(entries.size(), end - page));
    const auto bytes = static_cast<ssize_t>(wanted.size_bytes());
    if (pread(file_, wanted.data(), wanted.size_bytes(), static_cast<off_t>(page * sizeof entries[0])) != bytes) break;
    for (const std::uint64_t entry : wanted) {
      if ((entry & kPresentOrSwapped) == 0) continue;
      ((entry & kOfFile) != 0 ? use.clean_bytes : use.written_bytes) += static_cast<std::int64_t>(page_bytes);
      use.unshared_bytes += (entry & kMappedOnce) != 0 ? static_cast<std::int64_t>(page_bytes) : 0;
    }
  }
  return use;
}

}  // namespace memprobe::guard

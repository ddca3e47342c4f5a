#include "in_process/worker/leak/process_usage.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

#include "common/base/errors.h"

namespace memprobe {
namespace {

struct Listing {
  std::int64_t count = 0;
  long highest = -1;
};

/// Counts the numbered entries of a directory.
Listing list(const UniqueFd& directory) {
  Listing listing;
  alignas(dirent64) std::array<char, 8192> buffer;
  lseek(directory.get(), 0, SEEK_SET);
  for (ssize_t filled = 0; (filled = syscall(SYS_getdents64, directory.get(), buffer.data(), buffer.size())) > 0;) {
    for (ssize_t at = 0; at < filled;) {
      const auto* entry = reinterpret_cast<const dirent64*>(buffer.data() + at);
      at += entry->d_reclen;
      if (entry->d_name[0] == '.') continue;
      ++listing.count;
      listing.highest = std::max(listing.highest, std::strtol(entry->d_name, nullptr, 10));
    }
  }
  return listing;
}

}  // namespace

UsageMeter::UsageMeter()
    : statm_(open("/proc/self/statm", O_RDONLY | O_CLOEXEC)),
      descriptors_(open("/proc/self/fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC)),
      tasks_(open("/proc/self/task", O_RDONLY | O_DIRECTORY | O_CLOEXEC)) {
  if (!statm_ || !descriptors_ || !tasks_)
    throw CannotCheck("cannot watch mappings, descriptors and threads without /proc");
}

Usage UsageMeter::read() const {
  std::array<char, 256> text{};
  if (pread(statm_.get(), text.data(), text.size() - 1, 0) <= 0) throw CannotCheck("cannot read /proc/self/statm");
  const auto page = static_cast<std::int64_t>(page_bytes());
  char* rest = nullptr;
  const std::int64_t mapped_pages = std::strtoll(text.data(), &rest, 10);
  return {mapped_pages * page, std::strtoll(rest, nullptr, 10) * page, list(descriptors_).count, list(tasks_).count};
}

std::string UsageMeter::newest_descriptor() const {
  std::array<char, 512> target{};
  const ssize_t length =
      readlinkat(descriptors_.get(), std::to_string(list(descriptors_).highest).c_str(), target.data(), target.size());
  return {target.data(), static_cast<std::size_t>(std::max<ssize_t>(length, 0))};
}

}  // namespace memprobe

#include "supervisor/program/named_segments.h"

#include <sys/stat.h>

#include "memprobe/program.h"
#include "supervisor/process/installation.h"

namespace memprobe {
namespace {

std::vector<NamedSegment> all_segments() {
  constexpr std::uint64_t kBytesPerBlock = 512;
  std::vector<NamedSegment> all;
  std::error_code error;
  for (fs::directory_iterator entry(kSharedMemoryFolder, error); !error && entry != end(entry);
       entry.increment(error)) {
    if (struct stat file{}; lstat(entry->path().c_str(), &file) == 0)
      all.push_back({file.st_dev, file.st_ino, static_cast<std::uint64_t>(file.st_blocks) * kBytesPerBlock});
  }
  return all;
}

}  // namespace

NamedSegments::NamedSegments(Birthplaces birthplace_of) : birthplace_of_(std::move(birthplace_of)) {
  for (const NamedSegment& one : all_segments()) earlier_.insert(one.inode);
}

std::vector<NamedSegment> NamedSegments::of_job() const {
  std::vector<NamedSegment> own;
  for (const NamedSegment& one : all_segments()) {
    const std::optional<std::uint32_t> birthplace = birthplace_of_(one.inode);
    if (birthplace && !earlier_.contains(one.inode)) own.emplace_back(one).birthplace = *birthplace;
  }
  return own;
}

}  // namespace memprobe

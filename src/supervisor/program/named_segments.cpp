#include "supervisor/program/named_segments.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

#include "memprobe/program.h"

namespace memprobe {
namespace {

/// A machine may have thousands that are not the job's, so this asks for no more than their names and inodes.
template <typename Visit>
void visit_segments(Visit visit) {
  DIR* folder = opendir(kSharedMemoryFolder);
  if (folder == nullptr) return;
  while (const dirent* entry = readdir(folder)) visit(dirfd(folder), *entry);
  closedir(folder);
}

}  // namespace

NamedSegments::NamedSegments(Birthplaces birthplace_of) : birthplace_of_(std::move(birthplace_of)) {
  visit_segments([&](int /*folder*/, const dirent& entry) { earlier_.insert(entry.d_ino); });
}

std::vector<NamedSegment> NamedSegments::of_job() const {
  constexpr std::uint64_t kBytesPerBlock = 512;
  std::vector<NamedSegment> own;
  visit_segments([&](int folder, const dirent& entry) {
    const std::optional<std::uint32_t> birthplace = birthplace_of_(entry.d_ino);
    struct stat file {};
    if (birthplace && !earlier_.contains(entry.d_ino) && fstatat(folder, entry.d_name, &file, AT_SYMLINK_NOFOLLOW) == 0)
      own.push_back(
          {file.st_dev, file.st_ino, static_cast<std::uint64_t>(file.st_blocks) * kBytesPerBlock, *birthplace});
  });
  return own;
}

}  // namespace memprobe

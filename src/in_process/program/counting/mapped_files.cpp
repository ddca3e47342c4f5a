#include "in_process/program/counting/mapped_files.h"

#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <charconv>

namespace memprobe::guard {

std::optional<Backing> backing_of(const MapRequest& request) {
  const bool is_shared = (request.flags & MAP_SHARED) != 0;
  const Backing memory = is_shared ? Backing::shared_memory : Backing::own_memory;
  if ((request.flags & MAP_ANONYMOUS) != 0) return memory;
  struct stat file {};
  struct statfs system {};
  if (fstat(request.file, &file) != 0) return std::nullopt;
  if (S_ISCHR(file.st_mode) && file.st_rdev == makedev(1, 5)) return memory;  // /dev/zero
  if (!S_ISREG(file.st_mode)) return std::nullopt;
  if (fstatfs(request.file, &system) == 0 && (system.f_type == TMPFS_MAGIC || system.f_type == HUGETLBFS_MAGIC))
    return is_shared ? Backing::shared_memory : Backing::file_in_memory;
  return is_shared || (request.protection & PROT_WRITE) == 0 ? Backing::file : Backing::copied_file;
}

FileName name_of_file(int descriptor) {
  constexpr std::string_view kFolder = "/proc/self/fd/";
  std::array<char, 32> link{};
  std::to_chars(std::ranges::copy(kFolder, link.begin()).out, &link.back(), descriptor);
  FileName name{};
  const ssize_t length = readlink(link.data(), name.data(), name.size());
  return length > 0 && length < std::ssize(name) ? name : FileName{};
}

std::uint16_t number_of_file(Counts& counts, const FileName& name) {
  std::uint64_t hash = 1;
  for (const char letter : std::string_view(name.data())) hash = mix(hash, static_cast<unsigned char>(letter));
  if (const std::uint16_t* known = counts.files_by_hash.find(hash | 1U)) return *known;
  const auto number = static_cast<std::uint16_t>(counts.files_by_hash.size() + 1);
  if (number == counts.file_names.size() || !counts.files_by_hash.insert(hash | 1U, number)) return 0;
  counts.file_names[number] = name;
  return number;
}

}  // namespace memprobe::guard

#include "supervisor/program/job_meter.h"

#include <fmt/format.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <algorithm>
#include <ctime>
#include <sstream>

#include "common/base/files.h"
#include "common/base/text.h"
#include "supervisor/process/installation.h"
#include "supervisor/process/machine.h"

namespace memprobe {
namespace {

constexpr double kShortestMeterGapSeconds = 0.05;
/// The kernel walks a process's page tables to answer, so a large job is read less often.
constexpr double kMeterGapPerCost = 100;
/// It may run ahead of that share by this long, so that a short job is read often enough.
constexpr std::chrono::seconds kMeterCredit{60};

/// Bytes, by device and inode.
using SharedFiles = std::map<std::pair<dev_t, ino_t>, std::uint64_t>;

bool is_shared_memory(std::string_view path) {
  return std::ranges::any_of(std::array{"/dev/shm/", "/memfd:", "/SYSV", "/dev/zero"},
                             [&](const char* prefix) { return path.starts_with(prefix); });
}

bool add_by_its_blocks(const fs::path& path, SharedFiles& files) {
  constexpr std::uint64_t kBlockBytes = 512;
  struct stat file {};
  if (stat(path.c_str(), &file) != 0) return false;
  files[{file.st_dev, file.st_ino}] = static_cast<std::uint64_t>(file.st_blocks) * kBlockBytes;
  return true;
}

/// Returns how many descriptors the process has.
std::uint64_t add_open_files(pid_t pid, SharedFiles& files) {
  std::uint64_t count = 0;
  std::error_code error;
  std::error_code ignored;
  for (fs::directory_iterator entry(fmt::format("/proc/{}/fd", pid), error); !error && entry != end(entry);
       entry.increment(error), ++count) {
    if (is_shared_memory(fs::read_symlink(*entry, ignored).string())) add_by_its_blocks(*entry, files);
  }
  return count;
}

/// A process's own figures leave out the pages that it maps and has not touched, as with a worker's batch. A file that
/// has neither a name nor a descriptor left counts as far as it is mapped.
void add_mapped_files(pid_t pid, SharedFiles& files) {
  for (const std::string& line : split(read_file(fmt::format("/proc/{}/maps", pid)).value_or(""), '\n')) {
    const std::string path = line.substr(std::min(line.find('/'), line.size()));
    if (!is_shared_memory(path) || (path.starts_with("/dev/shm/") && add_by_its_blocks(path, files))) continue;
    std::uint64_t begin = 0, end = 0, offset = 0, inode = 0;
    unsigned device_major = 0, device_minor = 0;
    char separator = 0;
    std::string access;
    std::istringstream(line) >> std::hex >> begin >> separator >> end >> access >> offset >> device_major >>
        separator >> device_minor >> std::dec >> inode;
    if (access.ends_with('s')) files.try_emplace({makedev(device_major, device_minor), inode}, end - begin);
  }
}

}  // namespace

void JobMeter::measure(const std::vector<pid_t>& processes, const std::map<pid_t, std::int64_t>& inherited) {
  const std::clock_t began = std::clock();
  SharedFiles files;
  std::optional<std::uint64_t> own_bytes;
  std::uint64_t copied_bytes = 0;
  for (const pid_t pid : processes) {
    const std::uint64_t descriptors = add_open_files(pid, files);
    add_mapped_files(pid, files);
    if (rlimit limit{}; descriptors > most_.descriptors) {
      most_.descriptors = descriptors;
      most_.descriptor_limit = prlimit(pid, RLIMIT_NOFILE, nullptr, &limit) == 0 ? limit.rlim_cur : 0;
    }
    const std::string pages = read_file(fmt::format("/proc/{}/smaps_rollup", pid)).value_or("");
    const auto bytes_of = [&](const char* key) {
      return static_cast<std::int64_t>(keyed_number(pages, key).value_or(0));
    };
    if (keyed_number(pages, "Pss_Anon"))
      own_bytes = own_bytes.value_or(0) + static_cast<std::uint64_t>(bytes_of("Pss_Anon"));
    if (!inherited.contains(pid)) continue;
    const std::int64_t added = std::max<std::int64_t>(bytes_of("Anonymous") - inherited.at(pid), 0);
    copied_bytes += static_cast<std::uint64_t>(
        std::max<std::int64_t>(bytes_of("Private_Dirty") - bytes_of("Pss_Shmem") - added, 0));
  }
  std::uint64_t shared_bytes = 0;
  for (const auto& [file, bytes] : files) shared_bytes += bytes;
  if (own_bytes && *own_bytes + shared_bytes > most_.peak_bytes.value_or(0)) {
    most_.peak_bytes = *own_bytes + shared_bytes;
    most_.free_bytes = free_memory_bytes();
  }
  most_.shared_bytes = std::max(most_.shared_bytes, shared_bytes);
  most_.copied_bytes = std::max(most_.copied_bytes, copied_bytes);
  std::error_code error;
  const fs::space_info room = fs::space("/dev/shm", error);
  most_.shared_limit_bytes = error ? 0 : room.capacity;

  const std::chrono::duration<double> cost(static_cast<double>(std::clock() - began) / CLOCKS_PER_SEC);
  paid_until_ =
      std::max(paid_until_, Clock::now()) + std::chrono::duration_cast<Clock::duration>(kMeterGapPerCost * cost);
  due_ = std::max(seconds_from_now(std::max(kShortestMeterGapSeconds, 10 * cost.count())), paid_until_ - kMeterCredit);
}

}  // namespace memprobe

#include "supervisor/program/job_meter.h"

#include <fmt/format.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <cmath>
#include <ctime>
#include <utility>

#include "common/base/files.h"
#include "common/base/text.h"
#include "common/base/thinning.h"
#include "supervisor/heap/image/memory_image.h"
#include "supervisor/process/installation.h"
#include "supervisor/process/machine.h"
#include "supervisor/process/symbols.h"
#include "supervisor/program/anonymous_pages.h"
#include "supervisor/program/job_processes.h"

namespace memprobe {
namespace {

constexpr double kShortestMeterGapSeconds = 0.05;
/// The kernel walks a process's page tables to answer, so a large job is read less often.
constexpr double kMeterGapPerCost = 200;
/// It may run ahead of that share by this long, so that a short job is read often enough.
constexpr std::chrono::seconds kMeterCredit{120};
/// A job of more processes than this gets a third of that.
constexpr std::size_t kManyProcesses = 16;

struct SharedFile {
  std::uint64_t bytes = 0;
  bool is_mapped = false;
};

/// By device and inode.
using SharedFiles = std::map<std::pair<dev_t, ino_t>, SharedFile>;

bool is_shared_memory(std::string_view path) { return heap::backing_of(path) == heap::Backing::shared_memory; }

bool add_by_its_blocks(const fs::path& path, SharedFiles& files) {
  constexpr std::uint64_t kBlockBytes = 512;
  struct stat file {};
  if (stat(path.c_str(), &file) != 0) return false;
  files[{file.st_dev, file.st_ino}].bytes = static_cast<std::uint64_t>(file.st_blocks) * kBlockBytes;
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
  const MemoryMap map(pid, is_shared_memory);
  for (const MemoryMap::Region& region : map.regions()) {
    const bool has_name = region.path.starts_with(kSharedMemoryFolder) &&
                          add_by_its_blocks(fmt::format("/proc/{}/root{}", pid, region.path), files);
    if (!has_name && region.is_shared)
      files.try_emplace({region.device, region.inode}, SharedFile{region.end - region.begin});
    if (const auto file = files.find({region.device, region.inode}); file != files.end()) file->second.is_mapped = true;
  }
}

}  // namespace

std::optional<std::int64_t> job_bytes_of(const std::vector<pid_t>& processes) {
  SharedFiles files;
  std::optional<std::int64_t> bytes;
  for (const AnonymousPages& pages : anonymous_pages_of(processes)) {
    add_open_files(pages.pid, files);
    add_mapped_files(pages.pid, files);
    if (pages.own_bytes) bytes = bytes.value_or(0) + *pages.own_bytes;
  }
  for (const auto& [inode, file] : files)
    bytes = bytes ? std::optional(*bytes + static_cast<std::int64_t>(file.bytes)) : bytes;
  return bytes;
}

void JobMeter::measure(const std::vector<pid_t>& processes, const std::map<pid_t, std::int64_t>& inherited,
                       pid_t largest, JobWatch& watch) {
  const std::clock_t began = std::clock();
  SharedFiles files;
  std::optional<std::uint64_t> own_bytes;
  std::uint64_t copied_bytes = 0;
  std::uint64_t most_descriptors = 0;
  const std::vector<AnonymousPages> all_pages = anonymous_pages_of(processes);
  latest_[0] = std::exchange(latest_[1], {});
  for (const AnonymousPages& pages : all_pages) {
    const pid_t pid = pages.pid;
    latest_[1][pid] = pages.resident_bytes;
    const std::uint64_t descriptors = add_open_files(pid, files);
    if (pages.may_map_shared_memory) add_mapped_files(pid, files);
    most_descriptors = std::max(most_descriptors, descriptors);
    if (rlimit limit{}; descriptors > most_.descriptors) {
      most_.descriptors = descriptors;
      most_.descriptor_limit = prlimit(pid, RLIMIT_NOFILE, nullptr, &limit) == 0 ? limit.rlim_cur : 0;
    }
    if (pages.own_bytes) own_bytes = own_bytes.value_or(0) + static_cast<std::uint64_t>(*pages.own_bytes);
    if (!inherited.contains(pid)) continue;
    const std::int64_t added = std::max<std::int64_t>(pages.resident_bytes - inherited.at(pid), 0);
    copied_bytes += static_cast<std::uint64_t>(std::max<std::int64_t>(pages.private_bytes - added, 0));
  }
  std::vector<NamedSegment> closed = segments_.of_job();
  std::erase_if(closed, [&](const NamedSegment& one) {
    return !files.try_emplace({one.device, one.inode}, SharedFile{one.bytes, true}).second;
  });
  std::uint64_t shared_bytes = 0;
  std::uint64_t in_flight_bytes = 0;
  for (const auto& [inode, file] : files) {
    shared_bytes += file.bytes;
    in_flight_bytes += file.is_mapped ? 0 : file.bytes;
  }
  latest_[1][0] = static_cast<std::int64_t>(own_bytes.value_or(0) + shared_bytes);
  watch.add_measures(all_pages, static_cast<std::int64_t>(shared_bytes), std::ssize(files), closed);
  if (own_bytes && *own_bytes + shared_bytes > most_.peak_bytes.value_or(0)) {
    most_.peak_bytes = *own_bytes + shared_bytes;
    most_.processes = processes.size();
    most_.in_flight_bytes = processes.size() > 1 ? in_flight_bytes : 0;
    most_.free_bytes = free_memory_bytes();
  }
  const std::string status = process_file(largest, "status");
  if (own_bytes) {
    most_.latest_bytes = *own_bytes + shared_bytes;
    add_point({seconds_since(started_), static_cast<std::int64_t>(*own_bytes + shared_bytes),
               static_cast<std::int64_t>(shared_bytes), static_cast<std::int64_t>(most_descriptors),
               static_cast<std::int64_t>(keyed_number(status, "VmRSS").value_or(0))});
  }
  if (const auto bytes = keyed_number(status, "VmHWM");
      bytes && (most_.highest_resident.pid() != largest || std::cmp_greater(*bytes, most_.highest_resident.bytes())))
    most_.highest_resident = {largest, static_cast<std::int64_t>(*bytes)};
  most_.shared_bytes = std::max(most_.shared_bytes, shared_bytes);
  most_.copied_bytes = std::max(most_.copied_bytes, copied_bytes);
  std::error_code error;
  const fs::space_info room = fs::space(kSharedMemoryFolder, error);
  most_.shared_limit_bytes = error ? 0 : room.capacity;

  const std::chrono::duration<double> cost(static_cast<double>(std::clock() - began) / CLOCKS_PER_SEC);
  paid_until_ =
      std::max(paid_until_, Clock::now()) + std::chrono::duration_cast<Clock::duration>(kMeterGapPerCost * cost);
  due_ = std::max(seconds_from_now(std::max(kShortestMeterGapSeconds, 10 * cost.count())),
                  paid_until_ - kMeterCredit / (processes.size() > kManyProcesses ? 3 : 1));
}

/// The other processes are taken to have had the lesser of what they had before and after.
void JobMeter::note_spike(ProcessBytes anonymous) {
  std::int64_t of_others = INT64_MAX;
  for (auto& reading : latest_)
    of_others = std::min(of_others, reading.contains(anonymous.pid()) ? reading[0] - reading[anonymous.pid()] : 0);
  const auto bytes =
      static_cast<std::uint64_t>(std::max<std::int64_t>(of_others + anonymous.bytes(), anonymous.bytes()));
  if (most_.peak_bytes) most_.peak_bytes = std::max(*most_.peak_bytes, bytes);
}

void JobMeter::add_point(const JobPoint& point) {
  std::vector<JobPoint>& curve = most_.curve;
  curve.push_back(point);
  if (curve.size() > kMaxMemorySpans) point_seconds_ = 2 * point.seconds / kMaxMemorySpans;
  curve.resize(thin_out(std::span(curve), point_seconds_, [](const JobPoint& one) { return one.bytes; }));
}

}  // namespace memprobe

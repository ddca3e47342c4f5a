#include "supervisor/process/machine.h"

#include <sys/resource.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "common/base/files.h"
#include "common/base/loaded_malloc.h"
#include "common/base/numbers.h"
#include "common/base/text.h"
#include "memprobe/program.h"

namespace memprobe {
namespace {

std::string libc_version() {
#ifdef _CS_GNU_LIBC_VERSION
  std::array<char, 64> version{};
  if (confstr(_CS_GNU_LIBC_VERSION, version.data(), version.size()) != 0) return version.data();
#endif
  return "unknown";
}

std::string cpu_name() {
  // The first processor is enough, and reading them all is slow on a large machine.
  const std::string text = read_file("/proc/cpuinfo", 1024).value_or("");
  if (auto name = keyed_text(text, "model name")) return *name;
  const auto maker = keyed_text(text, "CPU implementer");
  const auto part = keyed_text(text, "CPU part");
  return maker && part ? "implementer " + *maker + ", part " + *part : "unknown";
}

struct CgroupFiles {
  const char* mount;
  const char* limit;
  const char* usage;
  const char* reclaimable;
  const char* events;
};

constexpr CgroupFiles kVersion1{"/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
                                "total_inactive_file", "memory.oom_control"};
constexpr CgroupFiles kVersion2{"/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file", "memory.events"};

struct CgroupFolder {
  const CgroupFiles* files;
  std::filesystem::path path;

  [[nodiscard]] std::string read(const char* name) const { return read_file(path / name).value_or(""); }
  [[nodiscard]] std::optional<std::int64_t> limit() const {
    const auto bytes = read_integer(read(files->limit));
    return bytes && *bytes < INT64_MAX / 2 ? bytes : std::nullopt;
  }
};

/// The memory cgroups of a process by the text of its /proc/PID/cgroup, each before its parents.
std::vector<CgroupFolder> memory_cgroups(const std::string& cgroups, const std::string& root) {
  std::vector<CgroupFolder> folders;
  for (const std::string& line : split(cgroups, '\n')) {
    const Words fields = split(line, ':');
    if (fields.size() < 3) continue;
    const Words controllers = split(fields[1], ',');
    const bool version1 = std::find(controllers.begin(), controllers.end(), "memory") != controllers.end();
    if (!version1 && !fields[1].empty()) continue;
    const CgroupFiles& files = version1 ? kVersion1 : kVersion2;
    for (std::filesystem::path group = join({fields.begin() + 2, fields.end()}, ":");; group = group.parent_path()) {
      folders.push_back({&files, root + files.mount + group.string()});
      if (!group.has_relative_path()) break;
    }
  }
  return folders;
}

std::uint64_t installed_bytes() { return static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES)) * page_bytes(); }

}  // namespace

/// Those that change what a check or a job may allocate.
static std::map<std::string, std::optional<std::uint64_t>> limits_of_machine() {
  std::map<std::string, std::optional<std::uint64_t>> limits;
  for (const auto& [name, resource] : {std::pair("memlock_bytes", RLIMIT_MEMLOCK),
                                       {"address_space_bytes", RLIMIT_AS},
                                       {"data_bytes", RLIMIT_DATA},
                                       {"stack_bytes", RLIMIT_STACK},
                                       {"descriptors", RLIMIT_NOFILE}}) {
    rlimit limit{};
    limits[name] = getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY ? std::optional(limit.rlim_cur)
                                                                                       : std::nullopt;
  }
  for (const char* name : {"max_map_count", "overcommit_memory"})
    limits[name] = read_integer(trim(read_file(std::string("/proc/sys/vm/") + name).value_or("")));
  limits["memory_bytes"] = memory_limit_bytes(read_file("/proc/self/cgroup").value_or(""));
  std::error_code error;
  const std::filesystem::space_info shared = std::filesystem::space("/dev/shm", error);
  limits["shared_memory_bytes"] = error ? 0 : shared.capacity;
  return limits;
}

Platform describe_platform() {
  utsname system{};
  uname(&system);
  // Several Slurm nodes can share a host name, and the scheduler's name is the one that an administrator acts on.
  const std::string node = environment_variable("SLURMD_NODENAME");
  return {.host = node.empty() ? system.nodename : node,
          .arch = system.machine,
          .kernel = system.release,
          .libc = libc_version(),
          .malloc = malloc_name(loaded_malloc_library()),
          .preload = environment_variable("LD_PRELOAD"),
          .page_bytes = page_bytes(),
          .cpu = cpu_name(),
          .limits = limits_of_machine()};
}

std::string malloc_name(const std::string& library_path) {
  const std::string name = std::filesystem::path(library_path).filename();
  return name.starts_with("libc.so") || name.starts_with("libc-2.") ? "glibc" : name;
}

std::uint64_t free_memory_bytes(const std::string& root) {
  std::uint64_t least =
      keyed_number(read_file(root + "/proc/meminfo").value_or(""), "MemAvailable").value_or(installed_bytes());
  for (const CgroupFolder& group : memory_cgroups(read_file(root + "/proc/self/cgroup").value_or(""), root)) {
    const std::optional<std::int64_t> limit = group.limit();
    if (!limit) continue;
    const auto reclaimable =
        static_cast<std::int64_t>(keyed_number(group.read("memory.stat"), group.files->reclaimable).value_or(0));
    const std::int64_t used =
        std::max<std::int64_t>(read_integer(group.read(group.files->usage)).value_or(0) - reclaimable, 0);
    least = std::min(least, static_cast<std::uint64_t>(std::max<std::int64_t>(*limit - used, 0)));
  }
  return least;
}

std::uint64_t memory_limit_bytes(const std::string& cgroups, const std::string& root) {
  std::uint64_t least = installed_bytes();
  for (const CgroupFolder& group : memory_cgroups(cgroups, root))
    least = std::min(least, static_cast<std::uint64_t>(group.limit().value_or(INT64_MAX)));
  return least;
}

std::optional<std::uint64_t> memory_kills() { return keyed_number(read_file("/proc/vmstat").value_or(""), "oom_kill"); }

std::optional<std::uint64_t> memory_kills_in(const std::string& cgroups, const std::string& root) {
  for (const CgroupFolder& group : memory_cgroups(cgroups, root)) {
    if (const auto kills = keyed_number(group.read(group.files->events), "oom_kill")) return kills;
  }
  return std::nullopt;
}

std::optional<std::uint64_t> small_stack_limit_bytes() {
  rlimit limit{};
  return getrlimit(RLIMIT_STACK, &limit) == 0 && limit.rlim_cur < 8 * kMiB ? std::optional(limit.rlim_cur)
                                                                           : std::nullopt;
}

std::optional<std::uint64_t> address_space_limit_bytes() {
  rlimit limit{};
  return getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY ? std::optional(limit.rlim_cur)
                                                                              : std::nullopt;
}

std::string launcher_rank() {
  for (const char* variable : kRankVariables) {
    if (std::string rank = environment_variable(variable); !rank.empty()) return rank;
  }
  return "";
}

}  // namespace memprobe

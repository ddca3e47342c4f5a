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
};

constexpr CgroupFiles kVersion1{"/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
                                "total_inactive_file"};
constexpr CgroupFiles kVersion2{"/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"};

std::uint64_t cgroup_free_bytes(const std::string& root, const CgroupFiles& files, std::filesystem::path group) {
  std::int64_t least = INT64_MAX;
  for (;; group = group.parent_path()) {
    const auto read = [&](const char* name) {
      return read_file(root + files.mount + (group / name).string()).value_or("");
    };
    if (const auto limit = read_integer(read(files.limit)); limit && *limit < INT64_MAX / 2) {
      const auto reclaimable =
          static_cast<std::int64_t>(keyed_number(read("memory.stat"), files.reclaimable).value_or(0));
      const std::int64_t used = std::max<std::int64_t>(read_integer(read(files.usage)).value_or(0) - reclaimable, 0);
      least = std::min(least, std::max<std::int64_t>(*limit - used, 0));
    }
    if (!group.has_relative_path()) return static_cast<std::uint64_t>(least);
  }
}

}  // namespace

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
          .cpu = cpu_name()};
}

std::string malloc_name(const std::string& library_path) {
  const std::string name = std::filesystem::path(library_path).filename();
  return name.starts_with("libc.so") || name.starts_with("libc-2.") ? "glibc" : name;
}

std::uint64_t free_memory_bytes(const std::string& root) {
  const auto installed = static_cast<std::uint64_t>(sysconf(_SC_PHYS_PAGES)) * page_bytes();
  std::uint64_t least =
      keyed_number(read_file(root + "/proc/meminfo").value_or(""), "MemAvailable").value_or(installed);
  for (const std::string& line : split(read_file(root + "/proc/self/cgroup").value_or(""), '\n')) {
    const Words fields = split(line, ':');
    if (fields.size() < 3) continue;
    const Words controllers = split(fields[1], ',');
    const bool version1 = std::find(controllers.begin(), controllers.end(), "memory") != controllers.end();
    if (!version1 && !fields[1].empty()) continue;
    least = std::min(least, cgroup_free_bytes(root, version1 ? kVersion1 : kVersion2,
                                              join({fields.begin() + 2, fields.end()}, ":")));
  }
  return least;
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

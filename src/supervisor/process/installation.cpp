#include "supervisor/process/installation.h"

#include "common/base/errors.h"
#include "common/base/files.h"

namespace memprobe {
namespace {

const fs::path& prefix() {
  std::error_code ignored;
  static const fs::path found = fs::read_symlink("/proc/self/exe", ignored).parent_path().parent_path();
  return found;
}

}  // namespace

fs::path helper_path(const std::string& name) { return prefix() / MEMPROBE_LIBEXEC / name; }

fs::path shared_path(const std::string& name) { return prefix() / MEMPROBE_SHARE / name; }

std::optional<fs::path> wheel_prefix() {
  std::error_code ignored;
  return fs::exists(helper_path("from-wheel"), ignored) ? std::optional(prefix()) : std::nullopt;
}

fs::path cache_path() {
  if (const fs::path cache = environment_variable("XDG_CACHE_HOME"); cache.is_absolute()) return cache / "memprobe";
  const fs::path home = environment_variable("HOME");
  return home.empty() ? home : home / ".cache" / "memprobe";
}

fs::path temporary_path() {
  const std::string chosen = environment_variable("TMPDIR");
  return chosen.empty() ? "/tmp" : absolute_path(chosen);
}

std::string absolute_path(const std::string& path) {
  std::error_code error;
  const fs::path whole = fs::absolute(path, error);
  fs::path tidy;
  for (const fs::path& part : whole) {
    if (part != "." && !part.empty()) tidy /= part;
  }
  return error ? path : tidy.string();
}

TemporaryFolder::TemporaryFolder(const fs::path& prefix) {
  std::string pattern = prefix.string() + "XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr)
    throw CannotCheck(with_errno("cannot make a folder in " + prefix.parent_path().string(), errno));
  path_ = pattern;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

}  // namespace memprobe

#include "supervisor/cli/output_file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <random>

#include "common/base/errors.h"
#include "common/base/numbers.h"
#include "common/base/text.h"

namespace memprobe {
namespace {

namespace fs = std::filesystem;

std::optional<std::int64_t> own_descriptor(const fs::path& path) {
  std::error_code ignored;
  return fs::equivalent(path.parent_path(), "/proc/self/fd", ignored) ? read_integer(path.filename().string())
                                                                      : std::nullopt;
}

/// Follows links, even to a file that does not exist yet, so that the rename replaces the file and not the link.
/// It stops at one of this process's descriptors, where /dev/stdout leads.
fs::path final_target(fs::path path) {
  std::error_code error;
  for (int links = 0; links < 40 && fs::is_symlink(path, error); ++links) {
    if (own_descriptor(path)) break;
    path = path.parent_path() / fs::read_symlink(path, error);
  }
  return path;
}

/// Only root may give a file away, and some file systems have no modes, so this does what it can.
void take_over_permissions(const UniqueFd& file, const std::string& replaced_path) {
  struct stat old {};
  if (stat(replaced_path.c_str(), &old) != 0) return;
  [[maybe_unused]] const bool owned =
      fchown(file.get(), old.st_uid, old.st_gid) == 0 || fchown(file.get(), geteuid(), old.st_gid) == 0;
  fchmod(file.get(), old.st_mode & ALLPERMS);
}

}  // namespace

OutputFile::OutputFile(const std::string& option, std::string path) : path_(std::move(path)) {
  const auto refusal = [&, given = path_](int error_number) {
    return UsageError(with_errno(option + ": cannot write " + quote(given), error_number));
  };
  std::error_code ignored;
  const auto target = final_target(path_);
  const bool exists = fs::exists(path_, ignored);
  const auto descriptor = own_descriptor(target);
  if (descriptor || (exists && !fs::is_regular_file(path_, ignored))) {
    direct_ = UniqueFd(descriptor ? fcntl(static_cast<int>(*descriptor), F_DUPFD_CLOEXEC, 0)
                                  : open(path_.c_str(), O_WRONLY | O_CLOEXEC));
    if (!direct_) throw refusal(errno);
    return;
  }
  path_ = target;
  if (!target.has_filename()) throw refusal(EISDIR);
  if (access(path_.c_str(), W_OK) != 0 && errno != ENOENT) throw refusal(errno);
  const auto [file, name] = create_temporary();
  if (!file) throw refusal(errno);
  unlink(name.c_str());
}

std::pair<UniqueFd, std::string> OutputFile::create_temporary() const {
  std::string name =
      fs::path(path_).parent_path() / fmt::format(".memprobe-{}-{:08x}.tmp", getpid(), std::random_device()());
  UniqueFd file(open(name.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  return {std::move(file), std::move(name)};
}

void OutputFile::write(std::string_view content) const {
  const std::string failure = "cannot write " + quote(path_);
  if (direct_) {
    if (!write_all(direct_.get(), content)) throw CannotCheck(with_errno(failure, errno));
    return;
  }
  const auto [file, name] = create_temporary();
  if (file) take_over_permissions(file, path_);
  if (file && write_all(file.get(), content) && fsync(file.get()) == 0 && std::rename(name.c_str(), path_.c_str()) == 0)
    return;
  const int error_number = errno;
  if (file) unlink(name.c_str());
  throw CannotCheck(with_errno(failure, error_number));
}

}  // namespace memprobe

#include "in_process/program/runtime/privileges.h"

#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/statvfs.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <cerrno>
#include <charconv>
#include <climits>
#include <cstdlib>
#include <cstring>

#include "in_process/program/runtime/process.h"

namespace memprobe::guard {
namespace {

using Path = FixedText<PATH_MAX>;

/// False when there is no such program.
bool find_executable(const Executable& executable, Path& path) {
  if (executable.name == nullptr) return false;
  if (executable.on_path && std::strchr(executable.name, '/') == nullptr) {
    const char* set = std::getenv("PATH");
    for (std::string_view folders = set != nullptr ? set : "/bin:/usr/bin"; !folders.empty();) {
      const std::string_view folder = take_until(folders, ":");
      path[0] = 0;
      for (const std::string_view part : {folder, {folder.empty() ? "" : "/"}, {executable.name}})
        append_text(path, part);
      if (access(path.data(), X_OK) == 0) return true;
    }
    return false;
  }
  path[0] = 0;
  if (executable.folder != AT_FDCWD && executable.name[0] != '/') {
    FixedText<16> number{};
    std::to_chars(number.data(), &number.back(), executable.folder);
    append_text(path, "/proc/self/fd/");
    append_text(path, number.data());
    if (executable.name[0] != 0) append_text(path, "/");
  }
  append_text(path, executable.name);
  return access(path.data(), X_OK) == 0;
}

bool gains_privileges(const char* path) {
  struct stat file {};
  if (stat(path, &file) != 0) return false;
  const uid_t user = (file.st_mode & S_ISUID) != 0 ? file.st_uid : geteuid();
  const gid_t group = (file.st_mode & S_ISGID) != 0 ? file.st_gid : getegid();
  const bool has_capabilities = getuid() != 0 && getxattr(path, "security.capability", nullptr, 0) > 0;
  if (user == getuid() && group == getgid() && !has_capabilities) return false;
  struct statfs mount {};
  const bool file_is_ignored =
      prctl(PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0) == 1 || (statfs(path, &mount) == 0 && (mount.f_flags & ST_NOSUID) != 0);
  return !file_is_ignored || geteuid() != getuid() || getegid() != getgid();
}

}  // namespace

void note_if_privileged(const Executable& executable) {
  const SavedErrno saved_errno;
  Path path;
  if (find_executable(executable, path) && gains_privileges(path.data()) && program->privileged_programs++ == 0)
    set_text(program->privileged_program, path.data());
}

}  // namespace memprobe::guard

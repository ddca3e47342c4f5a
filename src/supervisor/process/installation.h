#pragma once

#include <filesystem>
#include <optional>

namespace memprobe {

namespace fs = std::filesystem;

/// A program or library that was built with memprobe. The place is relative to the executable, so the tree can move.
fs::path helper_path(const std::string& name);
/// A source file that memprobe compiles or runs on this machine.
fs::path shared_path(const std::string& name);

/// The prefix of the Python environment that memprobe was installed into, if it came as a wheel.
std::optional<fs::path> wheel_prefix();

/// `$XDG_CACHE_HOME/memprobe`, else `~/.cache/memprobe`. Empty when there is no home.
fs::path cache_path();

/// `$TMPDIR`, else `/tmp`.
fs::path temporary_path();

/// Absolute and tidy, but with its links kept: a venv's Python is one.
std::string absolute_path(const std::string& path);

/// A folder that is removed, with its content, when the object goes.
class TemporaryFolder {
 public:
  /// Makes a new folder whose name starts with `prefix`. Throws CannotCheck.
  explicit TemporaryFolder(const fs::path& prefix);
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  [[nodiscard]] const fs::path& path() const { return path_; }

 private:
  fs::path path_;
};

}  // namespace memprobe

#pragma once

#include <string>
#include <string_view>

#include "common/base/files.h"

namespace memprobe {

/// A file to write. It is written whole and then renamed into place, so a reader never sees part of
/// it and an interrupted run leaves the old one. A pipe or device is written directly.
class OutputFile {
 public:
  /// Finds out now whether it can be written, and throws a UsageError that names `option` if not.
  OutputFile(const std::string& option, std::string path);

  /// Whether each write replaces the last.
  [[nodiscard]] bool is_regular() const { return !direct_; }
  /// Throws CannotCheck.
  void write(std::string_view content) const;

 private:
  /// A new file beside the target, or none with errno set.
  [[nodiscard]] std::pair<UniqueFd, std::string> create_temporary() const;

  std::string path_;
  UniqueFd direct_;
};

}  // namespace memprobe

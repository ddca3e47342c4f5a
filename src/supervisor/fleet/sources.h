#pragma once

// Which files `compare` reads, and which of them may hold no report without making the comparison incomplete.

#include <filesystem>
#include <map>
#include <vector>

#include "common/base/text.h"

namespace memprobe {

struct Source {
  enum class Kind {
    named,      ///< on the command line
    in_folder,  ///< found under a folder that was named
    in_hidden_folder,
    hidden,      ///< it is not read
    not_a_file,  ///< a pipe, a dead link or a link to a folder
  };

  std::filesystem::path path;
  Kind kind = Kind::named;
};

/// Throws a UsageError for a path that does not exist.
std::vector<Source> sources_under(const Words& paths);

/// Tells which host a file is the log of: it lies beside that host's report, and it or its folder is named after the
/// host or the report.
class LogFinder {
 public:
  void add_report(const std::filesystem::path& report, const std::string& host);
  /// Null when it is nobody's.
  [[nodiscard]] const std::string* host_of(const std::filesystem::path& log) const;

 private:
  std::map<std::filesystem::path, std::string> hosts_;  ///< by what their logs' paths start with
};

}  // namespace memprobe

#pragma once

#include <map>

#include "common/base/files.h"
#include "common/base/own_packages.h"
#include "memprobe/finding.h"
#include "memprobe/python_place.h"
#include "supervisor/heap/python/cells.h"

namespace memprobe {

/// Knows the Python code of a job: whose it is, the text of its lines, and what generated code stands for.
class JobSources {
 public:
  explicit JobSources(const Words& named_packages = {}) : own_packages_(named_packages) {}

  /// Takes each stack while its process lives. A notebook's cells exist only there, and the user's files may be edited
  /// or deleted before the job ends.
  void learn_from(const Stack& stack, pid_t pid, const PythonPlace& python, const fs::path& folder);

  /// Marks the user's frames, and adds those that `torch.compile` has replaced.
  [[nodiscard]] Stack marked(Stack stack) const;
  /// Also adds the text of each line, and leaves out memprobe's frames.
  Stack with_source(Stack stack, const fs::path& folder);

  [[nodiscard]] const OwnPackages& own_packages() const { return own_packages_; }

 private:
  /// Its text, and where each line starts.
  struct File {
    std::string text;
    std::vector<std::uint32_t> starts;
  };

  const File& file_at(const fs::path& path);

  OwnPackages own_packages_;
  std::map<std::string, File> files_;
  std::map<std::string, heap::NotebookCell> cells_;
  std::map<std::string, std::map<std::uint32_t, std::string>> compiled_;
};

}  // namespace memprobe

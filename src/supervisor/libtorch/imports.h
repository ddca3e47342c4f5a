#pragma once

#include <map>
#include <string>

#include "common/base/text.h"
#include "supervisor/libtorch/torch_install.h"

namespace memprobe {

/// An import may compile its extension first.
inline constexpr double kImportSeconds = 1800;

/// Finds out what `--import` stands for, once for each module and Python.
class Imports {
 public:
  /// The libraries that importing the module loads and that register operators, after those that they need. Throws
  /// CannotCheck, also when there is none.
  const Words& libraries_of(const std::string& module, const TorchInstall& torch);

 private:
  std::map<std::pair<std::string, std::string>, Words> known_;
};

/// Of the libraries that a process had loaded, in that order, those that it takes to have its operators again.
Words operator_libraries(const Words& loaded);

}  // namespace memprobe

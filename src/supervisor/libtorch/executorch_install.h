#pragma once

#include <string>

#include "supervisor/process/installation.h"

namespace memprobe {

struct ExecuTorchInstall {
  fs::path include;
  fs::path library;
};

/// `path` is a venv or conda prefix, a Python executable, or a folder with `include` and `lib`, as the `executorch`
/// package is. Empty stands for `python3`. Throws CannotCheck.
ExecuTorchInstall find_executorch(const std::string& path);

}  // namespace memprobe

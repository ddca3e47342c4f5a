#pragma once

#include <optional>
#include <string>
#include <vector>

#include "supervisor/process/installation.h"

namespace memprobe {

struct TorchInstall {
  fs::path root;         ///< the `torch` package folder, or an unpacked LibTorch
  std::string python;    ///< empty for an unpacked LibTorch
  fs::path torchvision;  ///< its package folder, when it is installed
  std::string version;
  std::string cuda_version;  ///< of the runtime that it was built with, where it says

  /// A library of this LibTorch with links resolved, since `$ORIGIN` must be its real folder. Empty when it lacks it.
  [[nodiscard]] fs::path library(const std::string& name) const;
  /// The libstdc++ that its environment brings along, as conda's do. Empty when it uses the system's.
  [[nodiscard]] fs::path cxx_runtime() const;
};

/// `path` is a venv or conda prefix, a Python executable, a `torch` package folder or an unpacked LibTorch.
/// Throws CannotCheck.
TorchInstall find_torch_at(const std::string& path);

/// The one that `python3` would import, else the one set up with the build or by an earlier `scripts/run`.
/// None when there is none. Throws CannotCheck when the first that is there is broken.
std::optional<TorchInstall> find_default_torch();

/// Runs the program that MEMPROBE_TORCH_SETUP names, as `scripts/run` arranges, and looks again.
/// None when that is unset. Throws CannotCheck when it fails.
std::optional<TorchInstall> set_up_default_torch();

/// The shared library of the install's Python. Throws CannotCheck.
std::string find_libpython(const TorchInstall& torch);

}  // namespace memprobe

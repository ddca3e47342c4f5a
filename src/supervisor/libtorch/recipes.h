#pragma once

// How to compile the libraries that memprobe builds against the user's own installs.

#include <string>

#include "common/base/text.h"
#include "supervisor/libtorch/executorch_install.h"
#include "supervisor/libtorch/torch_install.h"

namespace memprobe {

enum class TorchLibrary { adapter, selftest, asan_selftest, values };

struct Recipe {
  std::string what;  ///< "the adapter for torch 2.13.0"
  fs::path install;
  /// Made from the sources and the install's identity. It leaves out where the install lies, so a library that was
  /// built ahead of time serves the same install on any node.
  std::string file_name;
  Words arguments;  ///< for the compiler, without the output
};

/// Both throw CannotCheck.
Recipe torch_recipe(TorchLibrary library, const TorchInstall& torch);
Recipe executorch_recipe(const ExecuTorchInstall& install);

}  // namespace memprobe

#pragma once

#include <string>
#include <vector>

#include "supervisor/libtorch/torch_install.h"

namespace memprobe {

/// A library that memprobe compiles against the user's LibTorch.
enum class TorchLibrary { adapter, selftest, asan_selftest };

/// The command that compiles them: `$CXX`, else `c++`.
Words compiler_command();

/// Builds libraries on first use, and keeps them under a name made from their sources and the LibTorch's identity. That
/// name leaves out where the LibTorch lies, so a library built ahead of time serves the same LibTorch on any node.
/// Many processes may ask at once: one builds while the others wait, and a file appears only when it is whole.
class LibraryCache {
 public:
  /// Looks among the installed libraries, then in the user's cache, and else builds. Throws CannotCheck.
  fs::path get(TorchLibrary library, const TorchInstall& torch);

  /// Builds the library into the installation, unless it is there.
  static void install(TorchLibrary library, const TorchInstall& torch);

 private:
  std::optional<TemporaryFolder> fallback_;  ///< for this run alone, where the cache cannot be written
};

}  // namespace memprobe

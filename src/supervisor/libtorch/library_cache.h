#pragma once

#include <string>
#include <vector>

#include "supervisor/libtorch/recipes.h"

namespace memprobe {

/// The command that compiles a recipe: `$CXX`, else `c++`.
Words compiler_command();

/// Builds libraries on first use, and keeps them.
/// Many processes may ask at once: one builds while the others wait, and a file appears only when it is whole.
class LibraryCache {
 public:
  /// Looks among the installed libraries, then in the user's cache, and else builds. Throws CannotCheck.
  fs::path get(const Recipe& recipe);

  /// Builds the library into the installation, unless it is there.
  static void install(const Recipe& recipe);

 private:
  std::optional<TemporaryFolder> fallback_;  ///< for this run alone, where the cache cannot be written
};

}  // namespace memprobe

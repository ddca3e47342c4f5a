#pragma once

#include <map>
#include <string>

#include "common/base/files.h"
#include "memprobe/program.h"
#include "supervisor/process/installation.h"
#include "supervisor/verdict/observation.h"

namespace memprobe {

/// The file that all processes of a program map, in a temporary folder.
class SharedState {
 public:
  /// `library` is the helper to preload. Throws CannotCheck.
  SharedState(const ProgramOptions& options, const char* library);

  const ProgramState* operator->() const { return state_; }
  [[nodiscard]] const fs::path& folder() const { return folder_.path(); }
  [[nodiscard]] std::string path() const { return folder() / "state"; }

  /// Adds what the processes have written into it.
  void add_to(ProgramReport& report) const;

 private:
  [[nodiscard]] std::string preloadable(const fs::path& library) const;

  TemporaryFolder folder_;
  Mapping pages_;
  ProgramState* state_ = nullptr;
};

}  // namespace memprobe

#pragma once

#include <map>
#include <string>

#include "common/base/files.h"
#include "memprobe/program.h"
#include "supervisor/process/installation.h"
#include "supervisor/process/process.h"
#include "supervisor/program/program_stacks.h"
#include "supervisor/verdict/observation.h"

namespace memprobe {

/// The end of the path of the scripts that memprobe runs in a program.
inline constexpr const char* kScriptFolder = MEMPROBE_SHARE "/python/";

template <typename Facts>
Stack python_stack_in(const FirstTime<Facts>& record) {
  std::string_view written(record.python_stack.data(), record.python_stack.size());
  return read_python_stack(written).value_or(Stack());
}

/// The two files that all processes of a program map, in a temporary folder.
class SharedState {
 public:
  /// `library` is the helper to preload. Throws CannotCheck.
  SharedState(const ProgramOptions& options, const char* library);

  const ProgramState* operator->() const { return state_; }
  /// Tells the processes that wait that the supervisor is alive.
  void beat() { ++state_->heartbeat; }
  SimulationState& simulation() { return state_->simulation; }
  [[nodiscard]] const fs::path& folder() const { return folder_.path(); }
  [[nodiscard]] const ProgramSettings& settings() const { return settings_; }
  /// The value of `kProgramVariable`.
  [[nodiscard]] std::string path() const { return folder() / "settings"; }
  [[nodiscard]] int state_file() const { return state_file_.get(); }

  /// The most anonymous memory that a process has seen itself have since the last call.
  ProcessBytes take_spike() { return state_->peak_anonymous.exchange({}); }

  /// Adds what the processes have written into it.
  void add_to(ProgramReport& report) const;

 private:
  [[nodiscard]] std::string preloadable(const fs::path& library) const;
  void open_to_other_users(const fs::path& library);

  TemporaryFolder folder_;
  ProgramSettings settings_;
  UniqueFd state_file_;
  Mapping pages_;
  ProgramState* state_ = nullptr;
  Clock::time_point started_ = Clock::now();
};

}  // namespace memprobe

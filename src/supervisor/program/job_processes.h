#pragma once

#include <sys/types.h>

#include <map>
#include <optional>
#include <string>

#include "common/base/text.h"
#include "supervisor/process/process.h"

namespace memprobe {

/// One of /proc/PID, or nothing.
std::string process_file(pid_t pid, const char* name);
/// Without its secrets.
Words shown_command_of(pid_t pid);

/// Where its code and its stack start. A fork keeps that, and an exec changes it.
std::string layout_of(pid_t pid);

/// "the main process", "rank 1".
std::string name_of_process(pid_t pid, bool forked, const std::string& rank, pid_t main_pid);

/// None if the process has gone. It is 0 if the parent is outside this namespace.
std::optional<pid_t> parent_of(pid_t pid);

enum class Kinship { descendant, stranger, unknown };

/// Of a process to the root of the job. It is unknown when the process has gone, or /proc does not show it.
Kinship kinship_of(pid_t pid);

/// Looks from outside for processes of the job that have loaded LibTorch without the preloaded library, as one does
/// that a static or a setuid program has started. Such a process cannot tell us itself.
class Census {
 public:
  [[nodiscard]] Clock::time_point due() const { return due_; }
  void take_if_due();

  /// Those that the job has now.
  std::vector<pid_t> members();
  /// Each is a pid and its command.
  [[nodiscard]] const Words& unwatched() const { return unwatched_; }

 private:
  struct Known {
    Kinship kinship;
    std::string settled_image;  ///< reading a memory map is slow, so it is not read again until this changes by an exec
  };

  void examine(pid_t pid, Known& known);

  std::map<pid_t, Known> known_;
  Words unwatched_;
  Clock::time_point due_;
};

}  // namespace memprobe

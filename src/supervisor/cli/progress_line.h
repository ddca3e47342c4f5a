#pragma once

#include <fmt/format.h>
#include <unistd.h>

#include "common/base/files.h"
#include "supervisor/process/process.h"

namespace memprobe {

/// Counts cases or operators on stderr when that is a terminal, and wipes the line when it goes.
class ProgressLine {
 public:
  /// It shows nothing for fewer than `least` of them.
  ProgressLine(const char* what, std::size_t least) : what_(what), least_(least) {}
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine() { wipe(); }

  void wipe() {
    if (std::exchange(shown_, false)) write_all(STDERR_FILENO, "\r\033[K");
  }

  void update(std::size_t done, std::size_t total) {
    if (!on_terminal_ || total < least_ || (Clock::now() < next_update_ && done != total)) return;
    next_update_ = seconds_from_now(0.1);
    shown_ = true;
    write_all(STDERR_FILENO, fmt::format("\r\033[K{}/{} {}", done, total, what_));
  }

 private:
  const char* what_;
  std::size_t least_;
  bool on_terminal_ = isatty(STDERR_FILENO) != 0;
  bool shown_ = false;
  Clock::time_point next_update_;
};

}  // namespace memprobe

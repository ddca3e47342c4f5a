#pragma once

#include <map>

#include "supervisor/process/process.h"
#include "supervisor/verdict/observation.h"

namespace memprobe {

/// Reads from /proc what a job's processes take together, with each shared page counted once.
class JobMeter {
 public:
  [[nodiscard]] Clock::time_point due() const { return due_; }
  /// `inherited` has the resident bytes with which each forked process began.
  void measure(const std::vector<pid_t>& processes, const std::map<pid_t, std::int64_t>& inherited);

  [[nodiscard]] const JobMemory& most() const { return most_; }

 private:
  JobMemory most_;
  Clock::time_point due_;
  Clock::time_point paid_until_;  ///< when the time that it has used is within its share again
};

}  // namespace memprobe

#pragma once

#include <map>

#include "supervisor/process/process.h"
#include "supervisor/verdict/observation.h"

namespace memprobe {

/// Reads from /proc what a job's processes take together, with each shared page counted once.
class JobMeter {
 public:
  [[nodiscard]] Clock::time_point due() const { return due_; }
  /// `inherited` has the resident bytes with which each forked process began, and `largest` has had the most live
  /// bytes.
  void measure(const std::vector<pid_t>& processes, const std::map<pid_t, std::int64_t>& inherited, pid_t largest);

  [[nodiscard]] const JobMemory& most() const { return most_; }

 private:
  void add_point(const JobPoint& point);

  JobMemory most_;
  Clock::time_point started_ = Clock::now();
  double point_seconds_ = 0.01;  ///< the curve has one point in each such time
  Clock::time_point due_;
  Clock::time_point paid_until_;  ///< when the time that it has used is within its share again
};

}  // namespace memprobe

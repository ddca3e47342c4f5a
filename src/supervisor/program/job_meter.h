#pragma once

#include <map>

#include "supervisor/process/process.h"
#include "supervisor/program/job_watch.h"
#include "supervisor/program/named_segments.h"
#include "supervisor/verdict/observation.h"

namespace memprobe {

/// What processes take together now, with each shared page counted once and without files. None if the kernel does not
/// tell.
std::optional<std::int64_t> job_bytes_of(const std::vector<pid_t>& processes);

/// Follows that figure over a run.
class JobMeter {
 public:
  explicit JobMeter(NamedSegments::Birthplaces birthplace_of) : segments_(std::move(birthplace_of)) {}

  [[nodiscard]] Clock::time_point due() const { return due_; }
  /// `inherited` has the resident bytes with which each forked process began, and `largest` has had the most live
  /// bytes.
  void measure(const std::vector<pid_t>& processes, const std::map<pid_t, std::int64_t>& inherited, pid_t largest,
               JobWatch& watch);
  /// For the most that one process has seen itself have since the last reading, which may have been too brief for one.
  void note_spike(ProcessBytes anonymous);

  [[nodiscard]] const JobMemory& most() const { return most_; }

 private:
  void add_point(const JobPoint& point);

  NamedSegments segments_;
  JobMemory most_;
  /// The last two readings: the whole job at the pid 0, and the anonymous memory of each process.
  std::array<std::map<pid_t, std::int64_t>, 2> latest_;
  Clock::time_point started_ = Clock::now();
  double point_seconds_ = 0.01;  ///< the curve has one point in each such time
  Clock::time_point due_;
  Clock::time_point paid_until_;  ///< when the time that it has used is within its share again
};

}  // namespace memprobe

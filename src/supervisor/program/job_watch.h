#pragma once

#include <functional>

#include "supervisor/process/process.h"
#include "supervisor/program/anonymous_pages.h"
#include "supervisor/program/named_segments.h"
#include "supervisor/verdict/growth/job_trend.h"

namespace memprobe {

/// Follows which processes a job has, and their sizes. That is cheap, so it can keep up with the job's steps. Its
/// memory stays flat, however long the job and however many its processes.
class JobWatch {
 public:
  /// The number of the Python stack that started a process, or 0.
  using Birthplaces = std::function<std::uint32_t(pid_t)>;

  explicit JobWatch(Birthplaces birthplace_of) : birthplace_of_(std::move(birthplace_of)) {}

  /// It calls `list_processes` only if a reading is due.
  void read_if_due(const std::function<std::vector<pid_t>()>& list_processes);
  /// Adds what only the job's meter can tell.
  void add_measures(const std::vector<AnonymousPages>& processes, std::int64_t shared_bytes, std::int64_t segments,
                    const std::vector<NamedSegment>& closed);

  [[nodiscard]] const JobHistory& history() const { return history_; }

 private:
  Birthplaces birthplace_of_;
  JobHistory history_;
  Clock::time_point started_ = Clock::now();
  Clock::time_point due_;
};

}  // namespace memprobe

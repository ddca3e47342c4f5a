#pragma once

// Growth that shows only in the job as a whole. It is judged by the steps of the process that has worked for longest,
// and by the same rules.

#include "supervisor/verdict/growth/course.h"

namespace memprobe {

struct JobReading {
  double seconds = 0;
  std::int64_t bytes = 0;
  std::int64_t count = 0;  ///< of the processes or segments
};

using JobReadings = std::vector<JobReading>;

struct WatchedProcess {
  std::string name;
  std::uint32_t birthplace = 0;  ///< the number of the Python stack that started it, or 0
  JobReadings readings;          ///< of its anonymous memory
};

/// The processes that one line has started.
struct Family {
  JobReadings readings;  ///< of their number alone
  JobReading measured;   ///< the pages that they shared with nobody, when they were most
};

struct JobHistory {
  std::map<int, WatchedProcess> processes;
  std::map<std::uint32_t, Family> families;  ///< by birthplace
  JobReadings shared_memory;
  JobReadings closed_segments;  ///< the part of that which has only its name left
  std::uint32_t birthplace_of_closed = 0;
};

/// A process may take this much as it settles, without any leak.
inline constexpr std::int64_t kLeastRiseOfProcessBytes = 32 << 20;

struct JobRise {
  Rise rise;
  std::uint32_t birthplace = 0;
  int pid = 0;             ///< of the one process that grew
  std::int64_t count = 0;  ///< by how many the processes or segments rose
};

/// `leader` needs no sites.
std::vector<JobRise> rises_in_job(const JobHistory& job, const MemoryHistory& leader, std::int64_t tolerance_bytes);

}  // namespace memprobe

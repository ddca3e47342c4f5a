#pragma once

#include "supervisor/program/counts/holder_search.h"
#include "supervisor/program/counts/test_log.h"
#include "supervisor/program/looks/job_sources.h"

namespace memprobe {

/// Takes the batches of all processes of a job, and hands each part to whatever keeps it.
class CountsLog {
 public:
  /// Answers the pytest plugin.
  using TestAnswerer = std::function<std::string(const TestPart&, CountedProcess&)>;

  CountsLog(const ProgramOptions& options, Symbolizer& symbolizer, JobSources& sources, TestAnswerer answerer);

  /// Says whether it had news of a peak. A batch that was cut off is dropped: its sender has died, or will try again.
  bool take(std::string_view message, pid_t pid, Reply reply);
  [[nodiscard]] std::uint64_t batches() const { return batches_; }

  /// Starts a look at each process that a report would name.
  void look_now();
  /// Its number, or 0 if the process has not described that site.
  [[nodiscard]] std::uint32_t python_stack_at(pid_t pid, std::uint32_t site) const;

 private:
  PythonStacks python_stacks_;
  VariableUses variables_;

 public:
  MemoryLog growth;
  std::vector<PeakLog> peaks;  ///< by space
  TestLog tests;
  HolderSearch search;

 private:
  ProcessPointer process_for(const BatchRecord& batch, pid_t pid);
  ProcessPointer begin_process(const BatchRecord& batch, pid_t pid);

  TestAnswerer answerer_;
  std::map<pid_t, ProcessPointer> processes_;  ///< those that may still run
  std::uint64_t batches_ = 0;
};

}  // namespace memprobe

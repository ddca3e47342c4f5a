#pragma once

#include <chrono>
#include <deque>
#include <string_view>

#include "supervisor/process/installation.h"
#include "supervisor/process/process.h"
#include "supervisor/process/symbols.h"
#include "supervisor/program/counts/counted_process.h"
#include "supervisor/program/counts/counts_message.h"
#include "supervisor/program/looks/variable_uses.h"
#include "supervisor/program/program_stacks.h"
#include "supervisor/verdict/growth/memory_history.h"
#include "supervisor/verdict/observation.h"

namespace memprobe {

/// Keeps the memory history of each running process of a program, and the trends of those that have ended.
class MemoryLog {
 public:
  MemoryLog(std::int64_t tolerance_bytes, Symbolizer& symbolizer, const PythonStacks& python_stacks,
            VariableUses& variables)
      : tolerance_bytes_(tolerance_bytes),
        symbolizer_(symbolizer),
        python_stacks_(python_stacks),
        variables_(variables) {}

  void take(const SpanPart& part, const ProcessPointer& process);
  void take(const GainsPart& part, const ProcessPointer& process);

  /// For choosing what to look at: the sites that may become a finding, and those that a report would name now.
  [[nodiscard]] SiteBytes sites_growing_so_far(const CountedProcess& process) const;
  [[nodiscard]] SiteBytes sites_to_be_named(const CountedProcess& process) const;
  /// A block that was made by then has outlived many steps.
  [[nodiscard]] std::uint64_t progress_of_old_blocks(const CountedProcess& process) const;

  /// A line that leaks has older blocks than that.
  [[nodiscard]] std::uint64_t progress_of_last_third(const CountedProcess& process) const;

  /// The resident bytes with which each running process began, if it was forked.
  [[nodiscard]] std::map<pid_t, std::int64_t> inherited_bytes() const;

  /// The job was told to stop then. What it does as it winds down is left out.
  void stop_at(Clock::time_point time);
  /// For a report of a running job, whose last span may have ended long ago.
  void note_live_bytes(ProcessBytes now);

  /// Adds the processes that matter most, in that order, as they stand. Running ones that the deadline leaves no time
  /// for are only counted.
  void add_to(ProgramReport& report, const JobHistory& job, Clock::time_point deadline = Clock::time_point::max());

 private:
  struct Running {
    ProcessPointer counted;
    MemoryHistory history;
    std::int64_t inherited_bytes = 0;
    Words cache_settings;
    std::uint64_t progress_ever = 0;
    std::optional<std::int64_t> live_bytes;  ///< now, while a report of the running job is made
  };

  struct Conclusions {
    std::vector<ProcessMemory> processes;
    std::vector<Copier> copiers;
    MemoryHistory leader;      ///< the spans of the judged process that has worked for longest
    std::deque<pid_t> judged;  ///< the latest, which need no judging as a part of the job
  };

  [[nodiscard]] const Running* running(const CountedProcess& process) const;
  void save_history(const Running& process) const;
  void conclude(pid_t pid, const Running& process, Conclusions& into);
  void conclude_part(pid_t pid, const Running& process, bool on_gpu, Conclusions& into);
  void add_job_growth(const JobHistory& job, const Conclusions& all, ProgramReport& report);
  [[nodiscard]] MemoryHistory until_stop(MemoryHistory history) const;
  void name_sites(const Running& process, ProcessMemory& memory);
  void leave_out_bounded_caches(const Running& process, MemoryHistory& history, ProcessMemory& memory);
  std::vector<SiteShare> named(const SiteBytes& shares, const CountedProcess& process);
  std::vector<SiteShare> garbage_of(const Running& process, const MemoryHistory& history);

  std::int64_t tolerance_bytes_;
  Symbolizer& symbolizer_;
  const PythonStacks& python_stacks_;
  VariableUses& variables_;
  std::optional<double> stopped_seconds_;
  fs::path folder_;  ///< of the first process
  std::map<pid_t, Running> running_;
  Conclusions ended_;
  std::map<pid_t, std::pair<ProcessPointer, SiteBytes>> gains_;  ///< the largest, of processes that made few steps
  double started_seconds_ = std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
};

}  // namespace memprobe

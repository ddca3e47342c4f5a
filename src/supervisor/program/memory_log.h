#pragma once

#include <chrono>
#include <string_view>

#include "supervisor/process/installation.h"
#include "supervisor/process/process.h"
#include "supervisor/process/symbols.h"
#include "supervisor/program/program_stacks.h"
#include "supervisor/verdict/memory_history.h"
#include "supervisor/verdict/observation.h"

namespace memprobe {

/// Keeps the memory history of each running process of a program, and the trends of those that have ended.
class MemoryLog {
 public:
  MemoryLog(std::int64_t tolerance_bytes, Symbolizer& symbolizer)
      : tolerance_bytes_(tolerance_bytes), symbolizer_(symbolizer) {}

  /// Takes a SpanRecord and what follows it. One that was cut off is dropped.
  void take(std::string_view message, pid_t pid);
  void take(const Walk& walk, pid_t pid);

  /// The resident bytes with which each running process began, if it was forked.
  [[nodiscard]] std::map<pid_t, std::int64_t> inherited_bytes() const;

  /// Adds the processes that matter most, in that order, as they stand. Running ones that the deadline leaves no time
  /// for are only counted.
  void add_to(ProgramReport& report, Clock::time_point deadline = Clock::time_point::max());

 private:
  struct Running {
    MemoryHistory history;
    MemoryMap map;
    fs::path folder;
    std::string rank;
    std::int64_t inherited_bytes = 0;
    Words cache_settings;
    bool has_python = false;
    HoldingHistory holdings;
  };

  struct Conclusions {
    std::vector<ProcessMemory> processes;
    std::vector<Copier> copiers;
  };

  void conclude(pid_t pid, const Running& process, Conclusions& into);
  void conclude_part(pid_t pid, const Running& process, bool on_gpu, std::vector<ProcessMemory>& into);
  void name_sites(const Running& process, ProcessMemory& memory);
  void leave_out_bounded_caches(const Running& process, MemoryHistory& history, ProcessMemory& memory);
  std::vector<SiteShare> named(const SiteBytes& shares, const Running& process);

  std::int64_t tolerance_bytes_;
  Symbolizer& symbolizer_;
  PythonStacks python_stacks_;
  std::map<pid_t, Running> running_;
  Conclusions ended_;
  double started_seconds_ = std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
};

}  // namespace memprobe

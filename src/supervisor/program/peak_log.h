#pragma once

#include <map>
#include <string_view>

#include "memprobe/peak_record.h"
#include "supervisor/process/process.h"
#include "supervisor/process/symbols.h"
#include "supervisor/program/program_stacks.h"
#include "supervisor/verdict/holders/savings.h"
#include "supervisor/verdict/observation.h"

namespace memprobe {

/// Keeps what each process of a program has said of its peak, on the host or on one GPU.
class PeakLog {
 public:
  PeakLog(Symbolizer& symbolizer, Space space) : symbolizer_(symbolizer), space_(space) {}

  /// Takes a PeakRecord and what follows it. One that was cut off is dropped.
  void take(std::string_view message, pid_t pid);
  void take(const Walk& walk, pid_t pid);

  /// To be called about once a second, so that the time of a kill for memory is known.
  void watch_for_kills();

  /// The report must have the shared counts and the job's figures. A partial one gets no native stacks, as reading
  /// LibTorch's symbols would hold up the job.
  void add_to(ProgramReport& report);
  /// The same for a GPU's, of which `peak_live` is the exact figure.
  void add_device_to(ProgramReport& report, ProcessBytes peak_live);

 private:
  struct Site {
    SentSite place;
    PeakSiteRecord held;
  };
  using Sites = std::map<std::uint32_t, Site>;

  struct Told {
    pid_t pid;
    PeakRecord record;
    std::vector<TimePoint> curve;
    std::uint32_t python_stack = 0;
    Sites sites;
    std::optional<MemoryMap> map;
    fs::path folder;
    std::string cgroups;
    std::uint64_t earlier_cgroup_kills = 0;
    HoldingHistory holdings;
    std::int64_t walked_bytes = 0;  ///< the most that were live at a walk
    std::map<std::uint32_t, HighMoment> moments;
  };

  struct Refused {
    Refusal refusal;
    SentSite place;
    Told process;  ///< with the sites of that moment
  };

  Told& begin_process(pid_t pid);
  [[nodiscard]] bool was_killed_for_memory(const Told& process) const;
  std::optional<Sites> read_sites(std::string_view& message, std::size_t count);
  std::optional<std::map<std::uint32_t, HighMoment>> read_moments(std::string_view& message, std::size_t count);
  std::vector<Saving> savings_of(const Told& process, std::int64_t live_bytes, const ProgramReport& report);
  void note_refusal(const Told& process, const SentSite& place, Sites sites);
  Peak moment_of(const Told& process, std::int64_t live_bytes, bool with_native);
  std::vector<PeakSite> sites_of(const Told& process, bool with_native);
  Stack native_stack(const SentSite& site, const Told& process);
  [[nodiscard]] double since_start(double monotonic_seconds) const;

  Symbolizer& symbolizer_;
  Space space_;
  PythonStacks python_stacks_;
  SourceFiles sources_;
  std::vector<Told> processes_;  ///< those that run, and the highest of the others
  std::optional<Refused> refused_;
  std::optional<std::uint64_t> kills_;
  std::optional<Clock::time_point> last_kill_;
  Clock::time_point started_ = Clock::now();
};

}  // namespace memprobe

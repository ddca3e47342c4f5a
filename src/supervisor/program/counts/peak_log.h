#pragma once

#include <map>
#include <string_view>

#include "memprobe/peak_record.h"
#include "supervisor/process/process.h"
#include "supervisor/process/symbols.h"
#include "supervisor/program/counts/counted_process.h"
#include "supervisor/program/counts/counts_message.h"
#include "supervisor/program/looks/variable_uses.h"
#include "supervisor/program/program_stacks.h"
#include "supervisor/verdict/holders/savings.h"
#include "supervisor/verdict/observation.h"

namespace memprobe {

/// Keeps what each process of a program has said of its peak, on the host or on one GPU.
class PeakLog {
 public:
  PeakLog(Symbolizer& symbolizer, Space space, PythonStacks& python_stacks, VariableUses& variables)
      : symbolizer_(symbolizer), space_(space), python_stacks_(python_stacks), variables_(variables) {}

  void take(PeakPart part, const ProcessPointer& counted);

  // For choosing what to look at.

  /// 0 unless the process has the job's peak, as far as that is known.
  [[nodiscard]] std::int64_t peak_bytes_if_highest(const CountedProcess& counted) const;
  [[nodiscard]] SiteBytes sites_at_peak(const CountedProcess& counted) const;
  [[nodiscard]] bool saw_gradients(const CountedProcess& counted) const;
  /// At the last point of its curve.
  [[nodiscard]] std::int64_t latest_bytes(const CountedProcess& counted) const;
  /// For a process that is still at its peak.
  void count_next_look_for_peak(const CountedProcess& counted);

  /// To be called about once a second, so that the time of a kill for memory is known.
  void watch_for_kills();

  /// The report must have the shared counts and the job's figures. A partial one gets no native stacks, as reading
  /// LibTorch's symbols would hold up the job.
  void add_to(ProgramReport& report);
  /// The same for a GPU's, of which `peak_live` is the exact figure.
  void add_device_to(ProgramReport& report, ProcessBytes peak_live);

 private:
  /// By site and part.
  using Sites = std::map<std::pair<std::uint32_t, std::uint32_t>, PeakSiteRecord>;

  struct Sent {
    ProcessPointer counted;
    PeakRecord record;
    std::vector<TimePoint> curve;
    std::uint32_t python_stack = 0;
    Sites sites;
    std::string cgroups;
    std::uint64_t earlier_cgroup_kills = 0;
    std::map<std::uint32_t, HighMoment> moments;
    std::array<SentResident, 2> resident;

    [[nodiscard]] std::vector<PeakSiteRecord> parts() const;
    [[nodiscard]] SiteBytes bytes_by_site() const;
  };

  struct Refused {
    Refusal refusal;
    Sent process;  ///< with the sites of that moment
  };

  Sent& begin_process(const ProcessPointer& counted);
  [[nodiscard]] const Sent* sent_by(const CountedProcess& counted) const;
  [[nodiscard]] bool was_killed_for_memory(const Sent& process) const;
  void add_advice(const Sent& process, const ProgramReport& report, Peak& peak);
  void note_refusal(const Sent& process, const std::vector<PeakSiteRecord>& sites);
  void add_resident_size(const Sent& process, Peak& peak);
  static double rank_of(const Sent& process, std::int64_t live_bytes);
  Peak moment_of(const Sent& process, std::int64_t live_bytes, bool with_native);
  Stack native_stack(std::uint32_t site, const Sent& process);
  [[nodiscard]] double since_start(double monotonic_seconds) const;

  Symbolizer& symbolizer_;
  Space space_;
  std::string device_;
  PythonStacks& python_stacks_;
  VariableUses& variables_;
  std::vector<Sent> processes_;  ///< those that run, and the highest of the others
  std::optional<Refused> refused_;
  std::optional<std::uint64_t> kills_;
  std::optional<Clock::time_point> last_kill_;
  Clock::time_point started_ = Clock::now();
};

}  // namespace memprobe

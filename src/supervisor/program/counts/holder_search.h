#pragma once

#include "supervisor/program/counts/memory_log.h"
#include "supervisor/program/counts/peak_log.h"
#include "supervisor/program/looks/readers.h"
#include "supervisor/program/looks/variable_uses.h"
#include "supervisor/program/program_listener.h"

namespace memprobe {

/// Answers the pauses of a job's processes, looks at them when the policy says so, and keeps what was found with each.
class HolderSearch {
 public:
  HolderSearch(const ProgramOptions& options, MemoryLog& growth, std::vector<PeakLog>& peaks, VariableUses& variables,
               const OwnPackages& own_packages)
      : options_(options), growth_(growth), peaks_(peaks), variables_(variables), own_packages_(own_packages) {}

  void take(const ProcessPointer& process, const Pause& pause, Reply reply);
  /// For a report, while the process goes on.
  void look_now(const ProcessPointer& process);
  [[nodiscard]] bool is_looking_now() const { return looks_of_now_ != 0; }

  Readers& readers() { return readers_; }
  [[nodiscard]] const Readers& readers() const { return readers_; }
  void add_to(ProgramReport& report) const { report.why_no_holders = trouble_; }

 private:
  /// It answers when the last look that shares it lets the process go on.
  struct Answer;
  using SharedAnswer = std::shared_ptr<Answer>;
  using Plan = std::function<std::optional<LookRequest>()>;

  void order(const ProcessPointer& process, LookFindings& findings, std::uint32_t pause, Plan plan, SharedAnswer answer,
             std::function<void(const LookRelease&)> released = {});
  void note_trouble(pid_t pid, const LookResult& result);
  void look_at_peak(const ProcessPointer& process, const Pause& pause, const SharedAnswer& answer);
  /// For the sites of its peak that no look has settled, or for all if it is at its peak now.
  void look_at_rest_of_peak(const ProcessPointer& process, Space space, std::int64_t live_bytes,
                            const SharedAnswer& answer);
  void look_at_end(const ProcessPointer& process, const SharedAnswer& answer);
  void look_at_checkpoint(const ProcessPointer& process, const Pause& pause, const SharedAnswer& answer);
  void look_at_growth_so_far(const ProcessPointer& process, const SharedAnswer& answer);
  void look_at_test(const ProcessPointer& process, const Pause& pause, const SharedAnswer& answer);
  [[nodiscard]] LookRequest request_for_growth(const CountedProcess& process, const SiteBytes& growing,
                                               bool may_be_finding) const;

  const ProgramOptions& options_;
  MemoryLog& growth_;
  std::vector<PeakLog>& peaks_;
  VariableUses& variables_;
  const OwnPackages& own_packages_;
  Readers readers_;
  std::uint64_t optional_objects_ = 0;
  std::size_t looks_of_now_ = 0;
  std::optional<WhyNoHolders> trouble_;
};

}  // namespace memprobe

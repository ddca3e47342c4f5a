#include "supervisor/detectors/guard/guard_detector.h"

// The guard heap, and its runs that find a read between the end of a malloc block and the next aligned address.

#include <algorithm>

#include "supervisor/verdict/obstacles.h"

namespace memprobe {
namespace {

bool reads_squeezed_slack(const Fault& fault) {
  const FaultRecord& record = fault.record;
  const BlockRecord& block = record.block;
  return record.kind == FaultKind::guard_page && record.access != Access::write && !block.freed &&
         record.address - block.address - block.size_bytes < block.squeezed_bytes;
}

bool writes_outside(const Fault& fault) {
  return fault.record.kind == FaultKind::canary ||
         (fault.record.kind == FaultKind::guard_page && fault.record.access == Access::write);
}

class GuardDetector : public Detector {
 public:
  using Detector::Detector;

  void watch_calls(WorkerSpec& spec, TorchEnvironment& /*torch*/) override { add_guard_heap(spec); }
  [[nodiscard]] bool misaligns_tensors() const override { return true; }

  [[nodiscard]] std::optional<Attempt> follow_up(const Attempt& first, const Observation& seen,
                                                 int done) const override {
    const auto* evidence = std::get_if<OperatorEvidence>(&seen.evidence);
    const Squeeze squeeze = done == 0 ? Squeeze::plain_blocks : Squeeze::aligned_blocks_too;
    if (done == 2 || evidence == nullptr || seen.process.ending != Ending::finished || !seen.faults.empty() ||
        seen.detector.failed_squeeze != Squeeze::none || evidence->slack_needs < squeeze)
      return std::nullopt;
    Attempt squeezed{first.planned, first.work, first.limits};
    std::get<OperatorRequest>(squeezed.work).squeeze = squeeze;
    squeezed.limits.timeout_seconds = std::min(first.limits.timeout_seconds, 2 + 10 * seen.process.seconds);
    squeezed.limits.stop_at_fault = squeezed.limits.names_crashes = false;
    return squeezed;
  }

  /// Squeezing breaks malloc's promise of alignment, so all that correct code could then do is set aside: a crash, a
  /// wrong result, an access anywhere else. Code that rounds a pointer up within its own scratch does reach past the
  /// end, but it writes there too, which the canaries would have shown if it did so with aligned blocks.
  void merge(const Attempt& follow_up, Observation&& more, Observation& seen) const override {
    auto& evidence = std::get<OperatorEvidence>(seen.evidence);
    const auto* again = std::get_if<OperatorEvidence>(&more.evidence);
    const auto& faults = more.faults;
    if (!faults.empty() && reads_squeezed_slack(faults[0]) &&
        std::none_of(faults.begin(), faults.end(), writes_outside)) {
      seen.faults = {faults[0]};
      seen.faults[0].record.last = false;
    } else if (const auto obstacle = obstacle_in(more); obstacle && obstacle->obstacle == Obstacle::busy_machine) {
      seen.evidence = *obstacle;
    } else if (again == nullptr || !faults.empty() || (again->thrown && !evidence.thrown)) {
      seen.detector.failed_squeeze = std::get<OperatorRequest>(follow_up.work).squeeze;
      evidence.needs_fresh_process = true;
    } else {
      evidence.needs_fresh_process = evidence.needs_fresh_process || again->needs_fresh_process;
    }
  }
};

/// Guard bands on the device, and the guard heap for the host's side unless that is turned off.
class BackEndDetector final : public GuardDetector {
 public:
  /// A driver may compile each kernel on first use. The allowance is for that.
  explicit BackEndDetector(bool guards_host)
      : GuardDetector({.checks = guards_host ? Words{"guard-bands", "device-errors", "input-hash", "fill-pattern",
                                                     "guard-pages", "canaries"}
                                             : Words{"guard-bands", "device-errors", "input-hash"},
                       .summary = guards_host ? "guard bands with a guarded host" : "guard bands",
                       .slowdown = 12,
                       .allowance_bytes = 8192 * kMiB,
                       .slow_to_start = true}),
        guards_host_(guards_host) {}

  void watch_calls(WorkerSpec& spec, TorchEnvironment& /*torch*/) override {
    spec.setup.guard_bands = true;
    if (guards_host_) add_guard_heap(spec);
  }

  void count_bytes(WorkerSpec& spec, TorchEnvironment& /*torch*/) override {
    spec.setup.guard_bands = true;  // it can then go on to watch calls
    add_guard_heap(spec);
  }

  [[nodiscard]] bool misaligns_tensors() const override { return guards_host_; }

 private:
  bool guards_host_;
};

}  // namespace

std::unique_ptr<Detector> make_guard_detector(const Settings& /*settings*/) {
  return std::make_unique<GuardDetector>(
      DetectorTraits{.checks = {"guard-pages", "canaries", "fill-pattern", "input-hash"}, .summary = "guard pages"});
}

std::unique_ptr<Detector> make_back_end_detector(const Settings& settings) {
  return std::make_unique<BackEndDetector>(settings.sanitizer != Sanitizer::none);
}

}  // namespace memprobe

#include "runner/follow_ups.h"

#include <algorithm>

namespace memprobe {
namespace {

bool reads_squeezed_slack(const Fault& fault) {
  const FaultRecord& record = fault.record;
  const BlockRecord& block = record.block;
  return record.kind == FaultKind::guard_page && record.access == Access::read && !block.freed &&
         record.address - block.address - block.size_bytes < block.squeezed_bytes;
}

bool writes_outside(const Fault& fault) {
  return fault.record.kind == FaultKind::canary ||
         (fault.record.kind == FaultKind::guard_page && fault.record.access == Access::write);
}

}  // namespace

/// Squeezing breaks malloc's promise of alignment, so all that correct code could then do is set aside: a crash, a
/// wrong result, an access anywhere else. Code that rounds a pointer up within its own scratch does reach past the end,
/// but it writes there too, which the canaries would have shown if it did so with aligned blocks.
void look_into_slack(Worker& worker, OperatorRequest request, Limits limits, double case_seconds, Observation& seen) {
  auto* evidence = std::get_if<OperatorEvidence>(&seen.evidence);
  if (evidence == nullptr || seen.ending != Ending::finished || !seen.faults.empty()) return;
  limits.timeout_seconds = std::min(limits.timeout_seconds, 2 + 10 * case_seconds);
  limits.stop_at_fault = limits.names_crashes = false;
  for (const Squeeze squeeze : {Squeeze::plain_blocks, Squeeze::aligned_blocks_too}) {
    if (evidence->slack_needs < squeeze) return;
    request.squeeze = squeeze;
    const Observation squeezed = worker.run(request, limits);
    const auto& faults = squeezed.faults;
    if (!faults.empty() && reads_squeezed_slack(faults[0]) &&
        std::none_of(faults.begin(), faults.end(), writes_outside)) {
      seen.faults = {faults[0]};
      seen.faults[0].record.last = false;
      return;
    }
    const auto* again = std::get_if<OperatorEvidence>(&squeezed.evidence);
    if (again == nullptr || !faults.empty() || (again->thrown && !evidence->thrown)) {
      seen.failed_squeeze = squeeze;
      evidence->worn = true;
      return;
    }
    evidence->worn = evidence->worn || again->worn;
  }
}

void name_overrun_tensor(Worker& worker, OperatorRequest request, const Limits& limits, Observation& seen) {
  if (seen.faults.empty() || !request.trace) return;
  const BlockRecord& block = seen.faults[0].record.block;
  if (!block.tensor || block.freed || block.name[0] != 0 || seen.output_names.contains(block.serial)) return;
  request.spared_serial = block.serial;
  seen.output_names.merge(worker.run(request, limits).output_names);
}

}  // namespace memprobe

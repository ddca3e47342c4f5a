#include <fmt/format.h>

#include <system_error>

#include "common/base/numbers.h"
#include "supervisor/probes/pin/pin.h"

namespace memprobe {
namespace {

std::string why_not_locked(const LockEvidence& seen) {
  if (seen.limit_bytes && seen.rounded_bytes > *seen.limit_bytes) {
    return fmt::format(
        "{} is over the RLIMIT_MEMLOCK of {} ({} bytes); raise it with 'ulimit -l {}', memlock in "
        "/etc/security/limits.conf, "
        "LimitMEMLOCK= in a systemd unit, or docker's --ulimit memlock=",
        describe_size(seen.rounded_bytes), describe_size(*seen.limit_bytes), *seen.limit_bytes,
        seen.rounded_bytes / 1024);
  }
  if (seen.error_number != 0)
    return "mlock failed within RLIMIT_MEMLOCK: " + std::generic_category().message(seen.error_number);
  return fmt::format("mlock reported success for {}, but the kernel counts {} as locked and {} as resident",
                     describe_size(seen.rounded_bytes), describe_size(seen.locked_bytes),
                     describe_size(seen.resident_bytes));
}

/// Fails unless the kernel counted every page as locked, and none once it was unlocked.
void judge_lock(const LockEvidence& seen, Result& result) {
  result.status = Status::pass;
  result.detectors = {"kernel-accounting"};
  result.metrics = {{"locked_bytes", seen.locked_bytes},
                    {"memlock_limit_bytes", seen.limit_bytes ? Json(*seen.limit_bytes) : Json()},
                    {"still_locked_bytes", seen.still_locked_bytes}};
  result.summary = fmt::format("{} locked and released, limit {}", describe_size(seen.locked_bytes),
                               seen.limit_bytes ? describe_size(*seen.limit_bytes) : "none");
  if (seen.error_number != 0 || seen.locked_bytes < seen.rounded_bytes || seen.resident_bytes < seen.rounded_bytes) {
    result.findings.push_back({.kind = FindingKind::not_pinned, .message = why_not_locked(seen)});
  }
  if (seen.still_locked_bytes != 0) {
    result.findings.push_back({.kind = FindingKind::leak,
                               .message = describe_size(seen.still_locked_bytes) + " stayed locked after munlock"});
  }
}

/// Fails unless the driver calls the memory page-locked, and a round trip to the device through it keeps its bytes.
void judge_gpu_pin(const LockRequest& asked, const GpuPinEvidence& seen, Result& result) {
  result.status = Status::pass;
  result.detectors = {"pointer-attributes", "round-trip"};
  result.metrics = {{"locked_bytes", seen.pinned ? asked.size_bytes : 0}};
  result.summary = "page-locked, and a round trip kept its bytes";
  if (!seen.pinned) {
    result.findings.push_back(
        {.kind = FindingKind::not_pinned,
         .message = seen.refusal.empty() ? "the call succeeded, but the driver does not call the memory page-locked"
                                         : seen.refusal});
  }
  if (seen.first_wrong_byte) {
    result.findings.push_back(
        {.kind = FindingKind::wrong_result,
         .message = fmt::format("byte {} changed on its way to the device and back", *seen.first_wrong_byte)});
  }
  if (seen.still_pinned)
    result.findings.push_back(
        {.kind = FindingKind::leak, .message = "the driver still calls the memory page-locked after its release"});
}

void judge_copies(const CopyEvidence& seen, Result& result) {
  result.status = Status::pass;
  result.detectors = {"round-trip", "guard-bands"};
  result.metrics = {{"copies", seen.copies}, {"refused_copies", seen.refused_copies}};
  result.summary = counted(seen.copies, "copy", "copies") + " at awkward sizes, offsets and strides kept their bytes";
  if (seen.refused_copies != 0)
    result.notes.push_back(fmt::format("the back end refused {}, which were left out; the first: {}",
                                       counted(seen.refused_copies, "copy", "copies"), seen.refusal));
  if (seen.copies == 0) std::tie(result.obstacle, result.reason) = std::pair(Obstacle::not_on_device, seen.refusal);
  if (seen.wrong_copy.empty()) return;
  result.findings.push_back(
      {.kind = seen.wrote_beside ? FindingKind::out_of_bounds_write : FindingKind::wrong_result,
       .message = fmt::format("a copy of {} {} byte {} of the target's storage", seen.wrong_copy,
                              seen.wrote_beside ? "wrote beside its elements, at" : "left a wrong value at",
                              seen.first_wrong_byte)});
}

}  // namespace

void judge_pin(const Work& work, const Observation& observation, Result& result) {
  if (const auto* lock = std::get_if<LockEvidence>(&observation.evidence)) judge_lock(*lock, result);
  if (const auto* pin = std::get_if<GpuPinEvidence>(&observation.evidence))
    judge_gpu_pin(std::get<LockRequest>(work), *pin, result);
  if (const auto* copies = std::get_if<CopyEvidence>(&observation.evidence)) judge_copies(*copies, result);
  if (const auto* batch = std::get_if<BatchEvidence>(&observation.evidence)) judge_batch(*batch, result);
}

}  // namespace memprobe

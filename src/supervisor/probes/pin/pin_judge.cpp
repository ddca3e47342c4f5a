#include <fmt/format.h>

#include <system_error>

#include "common/base/numbers.h"
#include "supervisor/probes/pin/pin.h"

namespace memprobe {
namespace {

constexpr std::size_t kMaxFindings = 20;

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

/// Walks the batch before and after side by side.
class BatchJudge {
 public:
  explicit BatchJudge(Result& result) : result_(result) {}

  void compare(const BatchView& before, const BatchView& after, const std::string& path) {
    if (before.type == "tuple" && after.type == "list") {
      result_.notes.push_back(path + " was a tuple and came back as a list, as PyTorch does on purpose up to 2.6");
    } else if (before.kind != after.kind || (before.kind != "tensor" && before.type_id != after.type_id)) {
      const char* article = before.type == after.type ? "another class called " : "";
      return report(FindingKind::structure_changed, path,
                    fmt::format("was {} and came back as {}{}", before.type, article, after.type));
    }
    if (before.content != after.content) {
      return report(FindingKind::structure_changed, path,
                    fmt::format("was {} and came back as {}", before.content, after.content));
    }
    if (before.kind == "tensor") {
      ++tensors_;
      pinned_ += after.pinned ? 1 : 0;
      if (!after.pinned) report(FindingKind::not_pinned, path, "came back without being pinned");
    }
    if (keys_of(before) != keys_of(after)) {
      return report(FindingKind::structure_changed, path,
                    fmt::format("had {} and came back with {}", listing(before), listing(after)));
    }
    for (std::size_t i = 0; i < before.children.size(); ++i)
      compare(before.children[i], after.children[i], path + before.children[i].key);
  }

  [[nodiscard]] std::uint64_t tensors() const { return tensors_; }
  [[nodiscard]] std::uint64_t pinned() const { return pinned_; }

 private:
  static Words keys_of(const BatchView& node) {
    Words keys;
    for (const BatchView& child : node.children) keys.push_back(child.key);
    return keys;
  }

  static std::string listing(const BatchView& node) {
    if (node.children.empty() || node.children[0].key == "[0]") return counted(node.children.size(), "item");
    return "the fields " + abbreviate(join(keys_of(node), " "), 200);
  }

  void report(FindingKind kind, const std::string& path, const std::string& what) {
    if (reported_[kind]++ < kMaxFindings)
      result_.findings.push_back({.kind = kind, .message = path + " " + what, .buffer = Buffer{path}});
  }

  Result& result_;
  std::map<FindingKind, std::size_t> reported_;
  std::uint64_t tensors_ = 0;
  std::uint64_t pinned_ = 0;
};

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

/// Fails unless every container kept its type, fields and order, and every tensor was pinned.
void judge_batch(const BatchEvidence& seen, Result& result) {
  result.detectors = {"structure", seen.really_pinned ? "is-pinned" : "recorded-pin-calls"};
  if (seen.thrown) {
    result.status = Status::rejected;
    result.reason = *seen.thrown;
    return;
  }
  if (!seen.really_pinned)
    result.notes.emplace_back(
        "checked structure only: no GPU was used, so pin calls were recorded and no page was locked");
  result.status = Status::pass;
  BatchJudge judge(result);
  judge.compare(seen.before, seen.after, "batch");
  result.metrics = {{"tensors", judge.tensors()}, {"pinned_tensors", judge.pinned()}};
  result.summary = fmt::format("structure kept, {} of {} pinned", judge.pinned(), counted(judge.tensors(), "tensor"));
}

}  // namespace

void judge_pin(const Work& work, const Observation& observation, Result& result) {
  if (const auto* lock = std::get_if<LockEvidence>(&observation.evidence)) judge_lock(*lock, result);
  if (const auto* pin = std::get_if<GpuPinEvidence>(&observation.evidence))
    judge_gpu_pin(std::get<LockRequest>(work), *pin, result);
  if (const auto* batch = std::get_if<BatchEvidence>(&observation.evidence)) judge_batch(*batch, result);
}

}  // namespace memprobe

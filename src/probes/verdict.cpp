#include "probes/verdict.h"

#include <fmt/format.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>

#include "core/names.h"
#include "core/numbers.h"
#include "probes/align.h"
#include "probes/diagnose.h"
#include "probes/leak_judge.h"
#include "probes/operator_judge.h"
#include "probes/pin.h"

namespace memprobe {
namespace {

bool matches(const IgnoreRule& rule, const Finding& finding) {
  if (rule.kind != finding.kind) return false;
  if (rule.buffer.empty()) return true;
  const std::string name = finding.buffer ? finding.buffer->name : "";
  return name == rule.buffer || name.starts_with(rule.buffer + ".") || name.starts_with(rule.buffer + "[");
}

bool derails_the_call(FindingKind kind) {
  using enum FindingKind;
  return kind == out_of_bounds_read || kind == out_of_bounds_write || kind == use_after_free || kind == invalid_free ||
         kind == crash || kind == hang || kind == device_error;
}

/// Moves ignored findings aside. What follows a memory fault may be its doing, so the first one stands alone.
void sort_findings(std::vector<Finding> findings, const Settings& settings, Result& result) {
  for (Finding& finding : findings) {
    const bool ignored = std::any_of(settings.ignore.begin(), settings.ignore.end(),
                                     [&](const auto& rule) { return matches(rule, finding); });
    const bool last = !ignored && derails_the_call(finding.kind);
    (ignored ? result.expected_findings : result.findings).push_back(std::move(finding));
    if (last) return;
  }
}

std::string too_much_memory(std::uint64_t refused_bytes, const Settings& settings) {
  const std::string what = refused_bytes == 0
                               ? "it ran out of memory"
                               : fmt::format("an allocation of {} was refused", describe_size(refused_bytes));
  return fmt::format("{}; --max-memory is {}", what, describe_size(settings.max_memory_bytes));
}

/// Why the case could not be checked, if it is not to blame for how it ended.
std::optional<std::string> obstacle(const Observation& seen, const Settings& settings) {
  if (const auto* trouble = std::get_if<Trouble>(&seen.evidence)) return trouble->reason;
  if (seen.ending == Ending::over_memory)
    return "it was stopped for using more than --max-memory, " + describe_size(settings.max_memory_bytes);
  if (seen.ending == Ending::died && WIFSIGNALED(seen.wait_status) && WTERMSIG(seen.wait_status) == SIGKILL) {
    return std::string("the worker was killed by SIGKILL") + kWhyKilled;
  }
  if (!seen.faults.empty() && seen.faults[0].record.kind == FaultKind::signal &&
      seen.faults[0].record.refused_bytes != 0) {
    return too_much_memory(seen.faults[0].record.refused_bytes, settings) + ", and the process crashed after it";
  }
  if (seen.ending == Ending::died && seen.lacked_address_space)
    return "the process ended with its address space nearly used up" + last_words(seen.output_tail);
  const auto excuse_for_throw = [&](const auto* evidence) -> std::optional<std::string> {
    if (evidence != nullptr && evidence->device_error.value_or("").find("no kernel image") != std::string::npos) {
      return "this LibTorch or library was not built for the GPU: " + *evidence->device_error;
    }
    if (evidence == nullptr || !evidence->thrown) return std::nullopt;
    if (seen.on_gpu && evidence->thrown->out_of_memory)
      return "the GPU or the host ran out of memory: " + evidence->thrown->message;
    if (evidence->thrown->out_of_memory || evidence->refused_bytes != 0)
      return too_much_memory(evidence->refused_bytes, settings);
    const std::string& message = evidence->thrown->message;
    if (!message.ends_with(seen.on_gpu ? "from the 'CUDA' backend." : "from the 'CPU' backend.") ||
        message.find("'aten::") != std::string::npos)
      return std::nullopt;
    return message + " No loaded library has that kernel; one written in Python or Triton is out of reach";
  };
  if (auto reason = excuse_for_throw(std::get_if<OperatorEvidence>(&seen.evidence))) return reason;
  return excuse_for_throw(std::get_if<LeakEvidence>(&seen.evidence));
}

/// Lets the probe's own judge fill in status, metrics and findings.
void judge_evidence(const Case& planned, const Observation& seen, Result& result) {
  if (const auto* request = std::get_if<OperatorRequest>(&planned.work)) return judge_operator(*request, seen, result);
  if (const auto* leak = std::get_if<LeakEvidence>(&seen.evidence)) {
    return judge_leak(std::get<LeakRequest>(planned.work), *leak, seen.leak_stacks, result);
  }
  if (const auto* align = std::get_if<AlignEvidence>(&seen.evidence))
    return judge_align(std::get<AlignRequest>(planned.work), *align, result);
  if (const auto* pin = std::get_if<GpuPinEvidence>(&seen.evidence))
    return judge_gpu_pin(std::get<LockRequest>(planned.work), *pin, result);
  if (const auto* lock = std::get_if<LockEvidence>(&seen.evidence)) return judge_lock(*lock, result);
  if (const auto* batch = std::get_if<BatchEvidence>(&seen.evidence)) judge_batch(*batch, result);
}

}  // namespace

Result describe(const Case& planned) {
  return {.probe = planned.probe, .title = planned.title, .params = planned.params, .notes = planned.notes};
}

Result not_run(const Case& planned, const Unrunnable& why) {
  Result result = describe(planned);
  result.status = planned.optional ? Status::skip : why.status;
  result.reason = why.reason;
  return result;
}

Result judge(const Case& planned, const Observation& seen, const Settings& settings) {
  Result result = describe(planned);
  result.status = Status::pass;
  judge_evidence(planned, seen, result);
  std::vector<Finding> findings = diagnose(seen, timeout_seconds(planned, settings));
  findings.insert(findings.end(), result.findings.begin(), result.findings.end());
  result.findings.clear();
  if (!seen.device_findings.empty()) {
    // The sanitizer breaks the context on purpose, so the device error says nothing new.
    std::erase_if(findings, [](const Finding& finding) { return finding.kind == FindingKind::device_error; });
    findings.insert(findings.begin(), seen.device_findings.begin(), seen.device_findings.end());
  }

  if (const auto reason = obstacle(seen, settings)) {
    std::erase_if(findings, [](const Finding& finding) {
      return finding.kind == FindingKind::crash || finding.kind == FindingKind::device_error;
    });
    result.status = Status::error;
    result.reason = *reason;
  }
  sort_findings(std::move(findings), settings, result);
  if (!result.findings.empty()) {
    result.status = Status::fail;
    result.reason.clear();
  } else if (result.status == Status::pass && (seen.ending != Ending::finished || !seen.device_findings.empty())) {
    result.notes.emplace_back("the call could not go on after the ignored finding, so the rest of it was not checked");
  } else if (result.status == Status::rejected && planned.origin != Origin::user) {
    result.status = planned.origin == Origin::preset ? Status::error : Status::skip;
    result.reason = "this build cannot run the case: " + result.reason;
  }
  if (result.status == Status::error && planned.optional) result.status = Status::skip;
  return result;
}

void apply_expectation(const Expectation& expected, Result& result) {
  if (result.status == Status::error || result.status == Status::skip) return;
  const auto others = std::stable_partition(result.findings.begin(), result.findings.end(),
                                            [&](const Finding& finding) { return finding.kind == expected.kind; });
  const bool met = expected.kind ? others != result.findings.begin() : result.status == Status::rejected;
  result.expected_findings.insert(result.expected_findings.end(), result.findings.begin(), others);
  result.findings.erase(result.findings.begin(), others);
  if (!met) {
    const std::string instead = result.status == Status::fail   ? "found " + name_of(result.findings[0].kind)
                                : result.status == Status::pass ? "it passed"
                                                                : "it was rejected";
    result.findings.push_back(
        {.kind = FindingKind::unexpected,
         .message = fmt::format("expected {}, but {}", expected.kind ? name_of(*expected.kind) : "rejected", instead)});
  }
  result.status = result.findings.empty() ? Status::pass : Status::fail;
}

}  // namespace memprobe

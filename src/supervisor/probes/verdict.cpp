#include "supervisor/probes/verdict.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/names.h"
#include "common/base/numbers.h"
#include "supervisor/probes/align/align.h"
#include "supervisor/probes/leak/leak_judge.h"
#include "supervisor/probes/op/operator_judge.h"
#include "supervisor/probes/pin/pin.h"
#include "supervisor/verdict/diagnose.h"
#include "supervisor/verdict/obstacles.h"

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

/// What is left to keep a result without findings from standing as its probe's judge left it.
std::optional<Trouble> obstacle_to_verdict(const Case& planned, const Observation& seen, const Result& result) {
  if (result.obstacle) return Trouble{*result.obstacle, result.reason};
  if (result.status == Status::error) return Trouble{Obstacle::failed, "the worker gave no evidence to judge"};
  if (seen.unproven) return seen.unproven;
  if (result.status == Status::rejected && planned.known_valid)
    return Trouble{Obstacle::unsupported, "this build cannot run the case: " + result.reason};
  return std::nullopt;
}

void block(const Trouble& why, Origin origin, const Settings& settings, Result& result) {
  result.status = status_for(why.obstacle, origin, settings);
  result.obstacle = why.obstacle;
  result.reason = why.reason;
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

Result not_run(const Case& planned, const Trouble& why, const Settings& settings) {
  Result result = describe(planned);
  block(why, planned.origin, settings, result);
  return result;
}

Result judge(const Case& planned, const Observation& seen, const Settings& settings) {
  Result result = describe(planned);
  if (!planned.malloc.empty()) result.malloc = seen.malloc_library;
  judge_evidence(planned, seen, result);
  std::vector<Finding> findings = diagnose(seen);
  findings.insert(findings.end(), result.findings.begin(), result.findings.end());
  result.findings.clear();
  if (!seen.device_findings.empty()) {
    // The sanitizer breaks the context on purpose, so the device error says nothing new.
    std::erase_if(findings, [](const Finding& finding) { return finding.kind == FindingKind::device_error; });
    findings.insert(findings.begin(), seen.device_findings.begin(), seen.device_findings.end());
  }

  auto obstacle = obstacle_in(seen);
  if (obstacle) {
    std::erase_if(findings, [](const Finding& finding) {
      using enum FindingKind;
      return finding.kind == crash || finding.kind == hang || finding.kind == device_error;
    });
  }
  sort_findings(std::move(findings), settings, result);
  if (!result.findings.empty()) {
    result.status = Status::fail;
    result.obstacle.reset();
    result.reason.clear();
    return result;
  }
  const bool cut_short =
      seen.ending != Ending::finished || !seen.device_findings.empty() || result.status == Status::error;
  if (!obstacle && cut_short && !result.expected_findings.empty() && result.status != Status::rejected) {
    result.status = Status::pass;
    result.notes.emplace_back("the call could not go on after the ignored finding, so the rest of it was not checked");
    if (result.detectors.empty()) result.detectors = {"process-watch"};
  }
  if (!obstacle) obstacle = obstacle_to_verdict(planned, seen, result);
  if (obstacle) block(*obstacle, planned.origin, settings, result);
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

#include "supervisor/verdict/judge.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/names.h"
#include "common/base/numbers.h"
#include "supervisor/verdict/device_refusals.h"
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

bool spoils_the_rest(FindingKind kind) {
  using enum FindingKind;
  return kind == out_of_bounds_read || kind == out_of_bounds_write || kind == use_after_free || kind == invalid_free ||
         kind == crash || kind == hang || kind == device_error;
}

void name_operators(const Work& work, std::vector<Finding>& findings) {
  const Program* program = program_of(work);
  for (Finding& finding : findings) {
    if (program == nullptr || finding.step < 0) continue;
    finding.operator_name = program->calls.at(static_cast<std::size_t>(finding.step)).schema.name;
    finding.message = fmt::format("in step {} ({}): {}", finding.step, finding.operator_name, finding.message);
  }
}

/// Moves ignored findings aside. What follows a memory fault may be its doing, so the first one stands alone.
void sort_findings(std::vector<Finding> findings, const CaseRules& rules, const Settings& settings, Result& result) {
  for (Finding& finding : findings) {
    const bool ignored = std::any_of(settings.ignore.begin(), settings.ignore.end(),
                                     [&](const auto& rule) { return matches(rule, finding); });
    const bool last = !ignored && !rules.lists_every_fault && spoils_the_rest(finding.kind);
    (ignored ? result.expected_findings : result.findings).push_back(std::move(finding));
    if (last) return;
  }
}

/// It stands for the check that would have thrown on the CPU, unless the input is known to be valid. What the call
/// left behind is no result.
void take_device_assert(const std::string& text, const CaseRules& rules, std::vector<Finding>& findings,
                        Result& result) {
  findings.clear();
  if (rules.known_valid) findings.push_back({.kind = FindingKind::device_error, .message = text});
  result.status = Status::rejected;
  result.reason = text;
  result.device_assert = true;
}

/// What is left to keep a result without findings from standing as its probe's judge left it.
std::optional<Trouble> obstacle_to_verdict(const Case& planned, const Observation& seen, const Result& result) {
  if (result.obstacle) return Trouble{*result.obstacle, result.reason};
  if (result.status == Status::error) return Trouble{Obstacle::failed, "the worker gave no evidence to judge"};
  if (seen.detector.unproven) return seen.detector.unproven;
  if (result.status == Status::rejected && planned.rules.known_valid)
    return Trouble{Obstacle::unsupported, "this build cannot run the case: " + result.reason};
  return std::nullopt;
}

void block(const Trouble& why, Origin origin, const Settings& settings, Result& result) {
  result.status = status_for(why.obstacle, origin, settings);
  result.obstacle = why.obstacle;
  result.reason = why.reason;
}

void settle_without_findings(const Case& planned, const Observation& seen, std::optional<Trouble> obstacle,
                             const Settings& settings, Result& result) {
  const bool cut_short = seen.process.ending != Ending::finished || !seen.detector.device_findings.empty() ||
                         result.status == Status::error;
  if (!obstacle && !result.obstacle && cut_short && !result.expected_findings.empty() &&
      result.status != Status::rejected) {
    result.status = Status::pass;
    result.notes.emplace_back("the call could not go on after the ignored finding, so the rest of it was not checked");
    if (result.detectors.empty()) result.detectors = {"process-watch"};
  }
  if (!obstacle) obstacle = obstacle_to_verdict(planned, seen, result);
  if (obstacle) block(*obstacle, planned.rules.origin, settings, result);
}

}  // namespace

Result describe(const Case& planned) {
  return {.title = planned.label.title,
          .params = planned.label.params,
          .notes = planned.label.notes,
          .input_class = planned.rules.input_class};
}

Result not_run(const Case& planned, const Trouble& why, const Settings& settings) {
  Result result = describe(planned);
  block(why, planned.rules.origin, settings, result);
  return result;
}

Result judge(const Case& planned, const Observation& seen, EvidenceJudge judge_evidence, const Settings& settings) {
  Result result = describe(planned);
  if (!planned.launch.malloc.empty()) result.malloc = seen.process.malloc_library;
  judge_evidence(planned.work, seen, result);
  if (!seen.detector.flaws.empty()) result.notes.push_back(seen.detector.flaws);
  std::vector<Finding> findings = diagnose(seen);
  findings.insert(findings.end(), result.findings.begin(), result.findings.end());
  result.findings.clear();
  if (const auto text = device_assert_in(seen)) take_device_assert(*text, planned.rules, findings, result);
  if (!seen.detector.device_findings.empty()) {
    // The sanitizer breaks the context on purpose, so the device error says nothing new.
    std::erase_if(findings, [](const Finding& finding) { return finding.kind == FindingKind::device_error; });
    findings.insert(findings.begin(), seen.detector.device_findings.begin(), seen.detector.device_findings.end());
  }

  auto obstacle = obstacle_in(seen);
  std::erase_if(findings, [](const Finding& finding) { return finding.step == StepStarted::kOnCpu; });
  if (obstacle) {
    std::erase_if(findings, [](const Finding& finding) {
      using enum FindingKind;
      return finding.kind == crash || finding.kind == hang || finding.kind == device_error;
    });
  }
  name_operators(planned.work, findings);
  sort_findings(std::move(findings), planned.rules, settings, result);
  if (!result.findings.empty()) {
    if (seen.program) {  // it may also have failed by itself, or not have been watched
      Result rest = result;
      rest.expected_findings = std::exchange(rest.findings, {});
      settle_without_findings(planned, seen, obstacle, settings, rest);
      result.without_findings = {rest.status, rest.obstacle, rest.reason};
    }
    result.status = Status::fail;
    result.obstacle.reset();
    result.reason.clear();
    return result;
  }
  settle_without_findings(planned, seen, obstacle, settings, result);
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

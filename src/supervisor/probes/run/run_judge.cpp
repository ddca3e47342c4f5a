#include <fmt/format.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>

#include "common/base/names.h"
#include "common/base/python_files.h"
#include "common/layouts/torch_layout.h"
#include "supervisor/probes/run/job_findings.h"
#include "supervisor/probes/run/memory_findings.h"
#include "supervisor/probes/run/peak_findings.h"
#include "supervisor/probes/run/program_obstacles.h"
#include "supervisor/probes/run/run.h"
#include "supervisor/probes/run/test_findings.h"
#include "supervisor/verdict/diagnose.h"
#include "supervisor/verdict/program_findings.h"

namespace memprobe {
namespace {

constexpr double kLeastNotedGuardSeconds = 1;
constexpr const char* kInSecondRun = "in the second run, with --side start and no stdin, ";

void add_program_ending(const ProgramRequest& asked, const ProgramReport& seen, std::vector<Finding>& findings) {
  if (seen.timed_out && !asked.options.counts()) {
    auto hang = std::find_if(findings.begin(), findings.end(),
                             [](const Finding& one) { return one.kind == FindingKind::hang; });
    Finding& finding = hang != findings.end() ? *hang : findings.emplace_back(Finding{.kind = FindingKind::hang});
    finding.message = fmt::format("still running after {:.3g} s; if it is only slow, raise --timeout",
                                  asked.timeout_seconds.value_or(0));
  }
  const std::array crashes{SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP};
  const std::string message = "the program " + describe_wait_status(seen.wait_status);
  const bool explained = std::ranges::any_of(seen.faults, [](const auto& one) { return one.fault.record.last; }) ||
                         std::ranges::count(findings, message, &Finding::message) != 0;
  if (!explained && seen.watched_processes != 0 && std::count(crashes.begin(), crashes.end(), fatal_signal(seen)) != 0)
    findings.push_back({.kind = FindingKind::crash, .message = message});
}

/// The counts of both runs of `--side both`, and the ending of the first that failed.
ProgramReport in_total(const Observation& observation) {
  ProgramReport total = observation.program.value();
  if (!observation.second_run) return total;
  const ProgramReport& second = *observation.second_run;
  using P = ProgramReport;
  for (const auto count :
       {&P::watched_processes, &P::running_processes, &P::guarded_tensors, &P::guarded_blocks, &P::canary_only_tensors,
        &P::canary_only_blocks, &P::refused_blocks, &P::passed_over_blocks, &P::unredirected_processes})
    total.*count += second.*count;
  total.partial = second.partial;
  total.asks_verdict = second.asks_verdict;
  total.unwatched.insert(total.unwatched.end(), second.unwatched.begin(), second.unwatched.end());
  if (total.wait_status == 0) total.wait_status = second.wait_status;
  return total;
}

std::optional<Trouble> obstacle_in_runs(const ProgramRequest& asked, const Observation& observation) {
  std::optional<Trouble> obstacle = obstacle_in_program(asked, observation.program.value());
  if (!obstacle && !observation.why_no_second_run.empty())
    return Trouble{Obstacle::interrupted,
                   "the second run of --side both was not made: " + observation.why_no_second_run};
  if (obstacle || !observation.second_run) return obstacle;
  obstacle = obstacle_in_program(on_one_side(asked, Side::start), *observation.second_run);
  if (obstacle) obstacle->reason.insert(0, kInSecondRun);
  return obstacle;
}

/// What a failure without a finding may be due to, where there is a sign of that.
std::string advice_on_failure(const ProgramOptions& options, const Observation& observation) {
  if (options.under_sanitizer()) {
    return observation.detector.saw_device_assert
               ? ". A device-side assert failed, as one does for a bad index"
               : ". If it works without memprobe, it may need PyTorch's caching, as CUDA graphs do";
  }
  const ProgramReport& first = observation.program.value();
  if (options.side == Side::start || options.counts() || !failed_by_itself(first)) return "";
  if (observation.second_run)
    return failed_by_itself(*observation.second_run) ? ""
                                                     : ". It passed with --side start, which keeps tensors aligned";
  return first.complained_of_alignment ? ". It complained of alignment, which --side start keeps for tensors" : "";
}

std::string unwatched_side(Side side) {
  switch (side) {
    case Side::end: return "reads before a block need --side both";
    case Side::start: return "reads past a block need --side both";
    case Side::random: return "reads on each block's other side need --side both";
    case Side::both: break;
  }
  return "";
}

/// A package is better known than the file of its native code.
std::string name_of_library(const std::string& path) {
  const std::string file = path.substr(path.rfind('/') + 1);
  if (file.empty()) return "generated code";
  return package_of(path).empty() || path_among_packages(path) == file ? file
                                                                       : fmt::format("{} ({})", package_of(path), file);
}

void describe_overhead(const ProgramOptions& options, const ProgramReport& seen, Result& result) {
  if (options.overhead_percent == 0) {
    if (2 * seen.guard_seconds > seen.seconds && seen.guard_seconds >= kLeastNotedGuardSeconds)
      result.notes.push_back(
          fmt::format("guarding took {:.1f} s of the run's {:.1f} s, most of all for the blocks of {}; --overhead 10 "
                      "guards a share of the busiest sites' blocks instead",
                      seen.guard_seconds, seen.seconds, name_of_library(seen.slowest_library)));
    return;
  }
  const std::uint64_t guarded = seen.guarded_tensors + seen.guarded_blocks;
  const std::uint64_t all = guarded + seen.canary_only_tensors + seen.canary_only_blocks + seen.passed_over_blocks;
  const double share = all == 0 ? 1 : static_cast<double>(guarded) / static_cast<double>(all);
  result.metrics["guarded_share"] = share;
  result.summary = fmt::format("{:.3g}% of the blocks had guard pages", 100 * share) +
                   (result.summary.empty() ? "" : "; " + result.summary);
}

void describe_guard(const ProgramOptions& options, const ProgramReport& seen, Result& result) {
  result.detectors = {"guard-pages", "canaries", "process-watch"};
  if (options.scope != GuardScope::tensors) result.detectors.emplace_back("guarded-extensions");
  if (options.scope == GuardScope::all) result.detectors.emplace_back("guarded-libtorch");
  if (options.unset) result.detectors.emplace_back("unset-mark");
  result.summary = unwatched_side(options.side);
  result.detector_summary = fmt::format("{}, {} guarded", counted(seen.watched_processes, "process", "processes"),
                                        counted(seen.guarded_tensors, "tensor"));
  result.metrics.update(
      {{"guarded_tensors", seen.guarded_tensors},
       {"guarded_blocks", seen.guarded_tensors + seen.guarded_blocks},
       {"canary_only_blocks", seen.canary_only_tensors + seen.canary_only_blocks + seen.passed_over_blocks}});
  describe_overhead(options, seen, result);
  if (seen.device_allocations + seen.cached_device_tensors != 0)
    result.notes.emplace_back("the program used a GPU, and device memory was not checked; --device cuda does that");
}

void describe_sanitizer(const ProgramOptions& options, const ProgramReport& seen, Result& result) {
  result.detectors = {"compute-sanitizer:" + name_of(options.tool), "process-watch"};
  result.detector_summary =
      fmt::format("compute-sanitizer {} in {}, {} on GPUs", name_of(options.tool),
                  counted(seen.watched_processes, "process", "processes"), counted(seen.device_allocations, "block"));
  result.metrics.update({{"guarded_tensors", 0}, {"device_allocations", seen.device_allocations}});
  if (seen.running_processes != 0)
    result.notes.push_back(counted(seen.running_processes, "process", "processes") +
                           " outlived the command and had to be ended, as compute-sanitizer waits for all");
}

void describe_counting(const ProgramReport& seen, Result& result) {
  result.detectors = {"live-bytes", "resident-bytes", "process-watch"};
  result.detector_summary = counted(seen.watched_processes, "process", "processes") + " counted";
  result.metrics["guarded_tensors"] = 0;
  if (seen.cached_device_tensors != 0) {
    result.detectors.emplace_back("device-allocator");
    result.detector_summary += ", with tensors on GPUs";
  }
  if (seen.had_full_site_table)
    result.notes.emplace_back(
        "the program allocated at more places than memprobe has room for, so the later ones have no line");
  if (seen.timed_out)
    result.notes.emplace_back("--timeout ended the program, so this covers what it had run until then");
}

std::string describe_misalignment(const Misalignment& tensor) {
  const std::string line = users_line(tensor.python_stack);
  return fmt::format(
      "a tensor of {}{} lies {} past a multiple of {}, as those of a safetensors file with an unpadded header do. Some "
      "kernels and devices crash on that, so .clone() it, or save the file again",
      torch_layout::name_of_element(tensor.scalar_type), line.empty() ? "" : " that was made at " + line,
      counted(tensor.remainder, "byte"), torch_layout::alignment_of_element(tensor.scalar_type));
}

void add_program_notes(const ProgramReport& seen, Words& notes) {
  if (seen.misalignment) notes.push_back(describe_misalignment(*seen.misalignment));
  if (seen.canary_only_tensors + seen.canary_only_blocks != 0) {
    Words weakened;
    if (seen.canary_only_tensors != 0) weakened.push_back(counted(seen.canary_only_tensors, "tensor"));
    if (seen.canary_only_blocks != 0) weakened.push_back(counted(seen.canary_only_blocks, "malloc block"));
    const bool refused = 2 * seen.refused_blocks > seen.canary_only_tensors + seen.canary_only_blocks;
    notes.push_back(
        fmt::format("{} had canaries only, as {}: a read outside them, or after they were freed, goes unseen",
                    join(weakened, " and "),
                    refused ? "the system gave no more mappings or addresses for guard pages"
                            : "too many were alive for all to have guard pages"));
  }
  if (seen.privileged_programs != 0)
    notes.push_back(quote(seen.privileged_program) +
                    " is setuid, or gains privileges otherwise, so neither it nor what it starts could be followed");
  if (seen.unredirected_processes != 0)
    notes.emplace_back(
        "the system kept glibc's symbols read-only, so code that binds to it directly, as under RTLD_DEEPBIND, was not "
        "watched, and aborts if it frees a guarded block");
  if (seen.unreadable_pythons != 0)
    notes.emplace_back("memprobe cannot read the frames of this Python, so it gives no Python lines");
  if (seen.running_processes != 0)
    notes.push_back(counted(seen.running_processes, "watched process", "watched processes") +
                    " outlived the command, and a later fault there goes unseen");
}

void add_note_on_holders(const ProgramReport& seen, Result& result) {
  const auto lacks_holder = [](const Finding& one) {
    return (one.kind == FindingKind::leak || one.kind == FindingKind::over_budget) && !one.holder;
  };
  const std::optional<WhyNoHolders>& why = seen.why_no_holders;
  if (!why || !seen.has_verdict() || (!result.peak && std::ranges::none_of(result.findings, lacks_holder))) return;
  result.notes.push_back(fmt::format("{}, so {} may be missing{}{}", why->reason,
                                     result.peak ? "holders, savings and the role of an optimizer's state" : "holders",
                                     why->remedy.empty() ? "" : ". ", why->remedy));
}

/// As it is unless a finding stands.
void decide_status(const ProgramRequest& asked, const Observation& observation, const ProgramReport& seen,
                   Result& result) {
  const std::optional<ProgramReport>& second = observation.second_run;
  if (const auto obstacle = obstacle_in_runs(asked, observation)) {
    result.obstacle = obstacle->obstacle;
    result.reason = obstacle->reason + describe_last_output(observation.process.output_tail);
    if (obstacle->obstacle == Obstacle::interrupted && asked.options.leaks && !seen.partial &&
        result.findings.empty()) {
      const std::optional<Trouble> too_short = obstacle_in_memory(seen);
      result.notes.push_back("until then, " + (too_short ? too_short->reason : "there was " + result.summary));
    }
    const bool found_some = !result.findings.empty() || !observation.detector.device_findings.empty();
    if (found_some && obstacle->obstacle != Obstacle::not_watched && seen.killed_for_memory == 0)
      result.notes.push_back(obstacle->reason);
    if (found_some && asked.options.counts() && !uncounted_devices(seen).empty())
      result.notes.push_back(uncounted_devices(seen));
    if (found_some && !seen.unwatched.empty()) result.notes.push_back(describe_unwatched(seen));
  } else if (failed_by_itself(*observation.program) || (second && failed_by_itself(*second))) {
    result.status = Status::rejected;
    result.reason = fmt::format(
        "{}the program {}{}{}{}", failed_by_itself(*observation.program) ? "" : kInSecondRun,
        describe_wait_status(seen.wait_status),
        seen.shortage ? " after " + describe_shortage(*seen.shortage) : ", and no memory fault explains that",
        describe_last_output(observation.process.output_tail), advice_on_failure(asked.options, observation));
  } else {
    result.status = Status::pass;
    if (observation.detector.saw_device_assert)
      result.notes.emplace_back("a device-side assert failed, and the program went on");
  }
  if (seen.shortage && (result.status != Status::rejected || !result.findings.empty()))
    result.notes.push_back(describe_shortage(*seen.shortage));
}

}  // namespace

void judge_run(const Work& work, const Observation& observation, Result& result) {
  if (!observation.program) return;
  const auto& asked = std::get<ProgramRequest>(work);
  const ProgramReport seen = in_total(observation);
  result.torch = seen.torch_version;
  result.recording = seen.recording;
  result.metrics = {{"exit_code", fatal_signal(seen) != 0 ? 128 + fatal_signal(seen) : WEXITSTATUS(seen.wait_status)},
                    {"processes", seen.watched_processes}};
  if (seen.partial) result.metrics.erase("exit_code");
  if (asked.options.under_sanitizer()) {
    describe_sanitizer(asked.options, seen, result);
  } else {
    asked.options.counts() ? describe_counting(seen, result) : describe_guard(asked.options, seen, result);
    add_program_notes(seen, result.notes);
  }
  if (asked.own_script) result.detector_summary = result.summary = "";
  const std::optional<ProgramReport>& second = observation.second_run;
  result.findings = program_findings(seen.faults, second ? second->faults : std::vector<ProgramFault>());
  // Without its cache, LibTorch aborts where it would raise.
  const bool aborted_by_assert = observation.detector.saw_device_assert && fatal_signal(seen) == SIGABRT;
  if (!aborted_by_assert) add_program_ending(asked, *observation.program, result.findings);
  if (second) add_program_ending(asked, *second, result.findings);
  add_memory_findings(seen, asked.options.tolerance_bytes, result);
  add_job_findings(seen, result);
  add_peak_findings(asked, seen, result);
  if (asked.job_budget_bytes && result.peak) judge_job_budget(*asked.job_budget_bytes, result);
  add_test_findings(seen, result);
  add_note_on_holders(seen, result);
  if (asked.options.peak && asked.options.leaks && seen.has_verdict()) {
    if (const auto too_short = obstacle_in_memory(seen)) result.notes.push_back(too_short->reason);
  }
  decide_status(asked, observation, seen, result);
}

}  // namespace memprobe

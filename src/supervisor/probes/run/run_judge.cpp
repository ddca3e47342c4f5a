#include <fmt/format.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>

#include "common/base/names.h"
#include "supervisor/probes/run/memory_findings.h"
#include "supervisor/probes/run/run.h"
#include "supervisor/verdict/cause.h"
#include "supervisor/verdict/diagnose.h"
#include "supervisor/verdict/program_findings.h"

namespace memprobe {
namespace {

/// The first fault that `wanted` accepts, or null.
template <typename Wanted>
const ProgramFault* first_fault(const ProgramReport& seen, Wanted wanted) {
  const auto found = std::find_if(seen.faults.begin(), seen.faults.end(),
                                  [&](const ProgramFault& one) { return wanted(one.fault.record, one.place); });
  return found == seen.faults.end() ? nullptr : &*found;
}

int fatal_signal(const ProgramReport& seen) { return WIFSIGNALED(seen.wait_status) ? WTERMSIG(seen.wait_status) : 0; }

bool failed_by_itself(const ProgramReport& seen) { return seen.wait_status != 0 && !seen.timed_out; }

void add_program_ending(const ProgramRequest& asked, const ProgramReport& seen, std::vector<Finding>& findings) {
  if (seen.timed_out && !asked.options.leaks) {
    auto hang = std::find_if(findings.begin(), findings.end(),
                             [](const Finding& one) { return one.kind == FindingKind::hang; });
    Finding& finding = hang != findings.end() ? *hang : findings.emplace_back(Finding{.kind = FindingKind::hang});
    finding.message = fmt::format("still running after {:.3g} s; if it is only slow, raise --timeout",
                                  asked.timeout_seconds.value_or(0));
  }
  const std::array crashes{SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP};
  const bool explained =
      first_fault(seen, [](const FaultRecord& record, const ProgramPlace&) { return record.last; }) != nullptr;
  if (!explained && seen.watched_processes != 0 && std::count(crashes.begin(), crashes.end(), fatal_signal(seen)) != 0)
    findings.push_back(
        {.kind = FindingKind::crash, .message = "the program " + describe_wait_status(seen.wait_status)});
}

std::string why_no_device_tensor(const ProgramReport& seen) {
  return seen.device_allocations == 0 ? "the program used none"
                                      : "the program did not use PyTorch's caching allocator, which does the counting";
}

std::optional<Trouble> placement_trap(const ProgramReport& seen) {
  const ProgramFault* trap = first_fault(
      seen, [](const FaultRecord& record, const ProgramPlace&) { return record.kind == FaultKind::placement; });
  if (trap == nullptr) return std::nullopt;
  const std::string line = users_line(trap->place.python_stack);
  const std::string kernel = trap->fault.stack.empty() ? "a kernel" : trap->fault.stack[0].function;
  return Trouble{Obstacle::detector_failed,
                 fmt::format("{}{} counts on the 64-byte alignment of LibTorch's tensors, which the guard heap gives "
                             "up to end them at a page. "
                             "That is no fault of the program; run it again with --side start",
                             trap->operator_name.empty() ? kernel : trap->operator_name,
                             line.empty() ? "" : ", at " + line + ",")};
}

std::optional<Trouble> interruption(const ProgramReport& seen) {
  const bool sent_crash = first_fault(seen, [&](const FaultRecord& record, const ProgramPlace& place) {
                            return record.from_outside && place.pid == seen.pid;
                          }) != nullptr;
  const std::string so_far = "; this report covers what it had run until then";
  if (fatal_signal(seen) == SIGKILL && !seen.timed_out)
    return Trouble{
        Obstacle::interrupted,
        "the program was killed by SIGKILL, as happens when the machine or its cgroup runs out of memory" + so_far};
  if (!seen.timed_out && (sent_crash || ended_from_outside(seen.wait_status)))
    return Trouble{Obstacle::interrupted, "the program " + describe_wait_status(seen.wait_status) + so_far};
  if (seen.signal_from_outside != 0 && seen.wait_status != 0)
    return Trouble{Obstacle::interrupted,
                   fmt::format("the program {} after {}{}", describe_wait_status(seen.wait_status),
                               signal_name(seen.signal_from_outside), so_far)};
  return std::nullopt;
}

std::optional<Trouble> obstacle_under_sanitizer(const ProgramReport& seen) {
  if (auto interrupted = interruption(seen)) return interrupted;
  if (!seen.proof_failure.empty())
    return Trouble{Obstacle::detector_failed, "compute-sanitizer cannot vouch for the program: " + seen.proof_failure};
  if (seen.cached_device_tensors != 0)
    return Trouble{Obstacle::detector_failed,
                   fmt::format("the program turned PyTorch's caching on again, so {} shared larger blocks, where an "
                               "overrun goes unseen; let it leave {} alone",
                               counted(seen.cached_device_tensors, "tensor"), kNoCachingVariable)};
  if (seen.watched_processes != 0) return std::nullopt;
  return Trouble{Obstacle::not_watched,
                 fmt::format("nothing was watched: the program {}, and none of its processes took memory on a GPU",
                             describe_wait_status(seen.wait_status))};
}

/// Why the lack of a finding is no pass.
std::optional<Trouble> obstacle_in_program(const ProgramRequest& asked, const ProgramReport& seen) {
  if (asked.options.under_sanitizer()) return obstacle_under_sanitizer(seen);
  if (auto trap = placement_trap(seen)) return trap;
  if (!seen.proof_failure.empty())
    return Trouble{Obstacle::detector_failed, std::string(asked.options.leaks ? "counting" : "the guard heap") +
                                                  " is not working in a process of the program: " + seen.proof_failure};
  if (seen.undelivered_faults != 0)
    return Trouble{Obstacle::detector_failed, fmt::format("{} could not be reported, as happens when a process has no "
                                                          "file descriptor left, or has changed its user or network",
                                                          counted(seen.undelivered_faults, "fault"))};
  if (seen.unheard_processes != 0)
    return Trouble{Obstacle::detector_failed, counted(seen.unheard_processes, "process", "processes") +
                                                  " could not report its memory to the end, as happens when one has no "
                                                  "file descriptor left, or has changed its user or network"};
  if (auto interrupted = interruption(seen)) return interrupted;
  if (seen.watched_processes == 0) {
    return Trouble{Obstacle::not_watched,
                   fmt::format("nothing was watched: the program {}, and none of its processes loaded LibTorch. One "
                               "that is linked statically, or runs on another host or in a container, is out of reach",
                               describe_wait_status(seen.wait_status))};
  }
  if (asked.options.unset && seen.unset_processes == 0)
    return Trouble{Obstacle::detector_failed,
                   "--unset works through Python's torch package, and no process of the program could prove it there"};
  if (seen.lost_calls != 0)
    return Trouble{
        Obstacle::failed,
        counted(seen.lost_calls, "call") +
            " could not be recorded, as happens when TMPDIR is full or a process has no file descriptor left"};
  if (asked.options.records && seen.recording.empty())
    return Trouble{Obstacle::detector_failed,
                   "--record works through Python's torch package, which no process of the program imported, so no "
                   "plan was written"};
  if (asked.options.on_gpu && seen.cached_device_tensors == 0 && !failed_by_itself(seen))
    return Trouble{Obstacle::not_watched, "no tensor on a GPU was counted: " + why_no_device_tensor(seen)};
  return asked.options.leaks && !failed_by_itself(seen) ? obstacle_in_memory(seen.memory) : std::nullopt;
}

void describe_guard(const ProgramOptions& options, const ProgramReport& seen, Result& result) {
  result.detectors = {"guard-pages", "canaries", "process-watch"};
  if (options.scope != GuardScope::tensors) result.detectors.emplace_back("guarded-extensions");
  if (options.scope == GuardScope::all) result.detectors.emplace_back("guarded-libtorch");
  if (options.unset) result.detectors.emplace_back("unset-mark");
  result.detector_summary = fmt::format("{}, {} guarded", counted(seen.watched_processes, "process", "processes"),
                                        counted(seen.guarded_tensors, "tensor"));
  result.metrics.update({{"guarded_tensors", seen.guarded_tensors},
                         {"guarded_blocks", seen.guarded_tensors + seen.guarded_blocks},
                         {"canary_only_blocks", seen.canary_only_tensors + seen.canary_only_blocks}});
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
  } else if (seen.device_allocations != 0) {
    result.notes.push_back("device memory was not counted: " + why_no_device_tensor(seen));
  }
  if (seen.timed_out)
    result.notes.emplace_back("--timeout ended the program, so this covers what it had run until then");
}

void add_program_notes(const ProgramReport& seen, Words& notes) {
  if (seen.canary_only_tensors + seen.canary_only_blocks != 0) {
    Words weakened;
    if (seen.canary_only_tensors != 0) weakened.push_back(counted(seen.canary_only_tensors, "tensor"));
    if (seen.canary_only_blocks != 0) weakened.push_back(counted(seen.canary_only_blocks, "malloc block"));
    notes.push_back(join(weakened, " and ") +
                    " had canaries only, as too many were alive for all to have guard pages: a read outside them, or "
                    "after they were freed, goes unseen");
  }
  if (seen.running_processes != 0)
    notes.push_back(counted(seen.running_processes, "watched process", "watched processes") +
                    " outlived the command, and a later fault there goes unseen");
}

}  // namespace

void judge_run(const Work& work, const Observation& observation, Result& result) {
  if (!observation.program) return;
  const auto& asked = std::get<ProgramRequest>(work);
  const ProgramReport& seen = *observation.program;
  result.torch = seen.torch_version;
  result.recording = seen.recording;
  result.metrics = {{"exit_code", fatal_signal(seen) != 0 ? 128 + fatal_signal(seen) : WEXITSTATUS(seen.wait_status)},
                    {"processes", seen.watched_processes}};
  if (asked.options.under_sanitizer()) {
    describe_sanitizer(asked.options, seen, result);
  } else {
    asked.options.leaks ? describe_counting(seen, result) : describe_guard(asked.options, seen, result);
    add_program_notes(seen, result.notes);
  }
  if (asked.own_script) result.detector_summary.clear();
  result.findings = program_findings(seen.faults);
  // Without its cache, LibTorch aborts where it would raise.
  const bool aborted_by_assert = observation.detector.saw_device_assert && fatal_signal(seen) == SIGABRT;
  if (!aborted_by_assert) add_program_ending(asked, seen, result.findings);
  add_memory_findings(seen.memory, asked.tolerance_bytes, result);

  if (const auto obstacle = obstacle_in_program(asked, seen)) {
    result.obstacle = obstacle->obstacle;
    result.reason = obstacle->reason + describe_last_output(observation.process.output_tail);
    const bool found_some = !result.findings.empty() || !observation.detector.device_findings.empty();
    if (found_some && obstacle->obstacle != Obstacle::not_watched) result.notes.push_back(obstacle->reason);
  } else if (failed_by_itself(seen)) {
    result.status = Status::rejected;
    result.reason =
        fmt::format("the program {}, and no memory fault explains that{}", describe_wait_status(seen.wait_status),
                    describe_last_output(observation.process.output_tail));
    if (asked.options.under_sanitizer()) {
      result.reason += observation.detector.saw_device_assert
                           ? ". A device-side assert failed, as one does for a bad index"
                           : ". If it works without memprobe, it may need PyTorch's caching, as CUDA graphs do";
    } else if (asked.options.side != Side::start && !asked.options.leaks) {
      result.reason += ". If it works without memprobe, it may check that tensors are aligned: try --side start";
    }
  } else {
    result.status = Status::pass;
    if (observation.detector.saw_device_assert)
      result.notes.emplace_back("a device-side assert failed, and the program went on");
  }
}

}  // namespace memprobe

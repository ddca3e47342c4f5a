#include "supervisor/probes/run/program_obstacles.h"

#include <fmt/format.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>

#include "common/base/numbers.h"
#include "supervisor/probes/run/memory_findings.h"
#include "supervisor/verdict/diagnose.h"
#include "supervisor/verdict/frames.h"

namespace memprobe {
namespace {

/// The first fault that `wanted` accepts, or null.
template <typename Wanted>
const ProgramFault* first_fault(const ProgramReport& seen, Wanted wanted) {
  const auto found = std::find_if(seen.faults.begin(), seen.faults.end(),
                                  [&](const ProgramFault& one) { return wanted(one.fault.record, one.place); });
  return found == seen.faults.end() ? nullptr : &*found;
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

std::optional<Trouble> obstacle_in_counts(const ProgramRequest& asked, const ProgramReport& seen) {
  const auto is_asked_for = [&](const std::string& device) { return asked.is_for(device); };
  if (asked.options.on_gpu && std::ranges::none_of(seen.counted_devices, is_asked_for) && !failed_by_itself(seen))
    return Trouble{Obstacle::not_watched, asked.device == "cuda"
                                              ? "no tensor on a GPU was counted: " + why_no_device_tensor(seen)
                                              : fmt::format("no tensor on {} was counted: the program had them on {}",
                                                            asked.device, join(seen.counted_devices, ", "))};
  if ((asked.options.leaks || asked.options.peak) && !failed_by_itself(seen) && !uncounted_devices(seen).empty())
    return Trouble{Obstacle::not_watched, uncounted_devices(seen)};
  if (asked.job_budget_bytes && !seen.job.peak_bytes)
    return Trouble{Obstacle::detector_failed,
                   "this kernel does not tell what processes share, so --job-budget could not be judged"};
  if (seen.unjudged_processes != 0)
    return Trouble{Obstacle::interrupted, "the growth of " + counted(seen.unjudged_processes, "process", "processes") +
                                              " was left out, to answer in time; ask again"};
  if (asked.options.peak && !seen.peak)
    return Trouble{Obstacle::detector_failed, "no process of the program could report its peak"};
  return asked.options.leaks && !asked.options.peak && !failed_by_itself(seen) ? obstacle_in_memory(seen)
                                                                               : std::nullopt;
}

}  // namespace

int fatal_signal(const ProgramReport& seen) { return WIFSIGNALED(seen.wait_status) ? WTERMSIG(seen.wait_status) : 0; }

bool failed_by_itself(const ProgramReport& seen) { return seen.wait_status != 0 && !seen.timed_out; }

std::string why_no_device_tensor(const ProgramReport& seen) {
  return seen.device_allocations == 0 ? "the program used none"
                                      : "the program did not use PyTorch's caching allocator, which does the counting";
}

std::string uncounted_devices(const ProgramReport& seen) {
  Words names = seen.uncounted_types;
  std::erase(names, "cuda");
  if (!names.empty())
    return fmt::format(
        "the program had tensors on {}, whose memory memprobe cannot count. The figures cover only the rest",
        join(names, " and "));
  const bool used_cuda = seen.device_allocations != 0 || !seen.uncounted_types.empty();
  return used_cuda && seen.cached_device_tensors == 0 ? "the memory of a GPU was not counted: the program did not use "
                                                        "PyTorch's caching allocator, which does the counting"
                                                      : "";
}

std::string describe_unwatched(const ProgramReport& seen) {
  return first_few(seen.unwatched, 3) +
         " loaded LibTorch and was not watched, as happens when it is setuid, or was started without LD_PRELOAD and "
         "MEMPROBE_RUN by a program that is setuid or linked statically";
}

std::string describe_shortage(const Shortage& shortage) {
  const std::string line = users_line(shortage.python_stack);
  const std::string place = line.empty() ? "" : " at " + line;
  if (shortage.resource == Resource::descriptors)
    return fmt::format("a process ran out of file descriptors{}, where ulimit -n allows {}", place, shortage.limit);
  return fmt::format("a process ran out of shared memory{}, where /dev/shm has {} (in Docker, --shm-size sets that)",
                     place, roughly_size(shortage.limit));
}

std::optional<Trouble> obstacle_in_program(const ProgramRequest& asked, const ProgramReport& seen) {
  if (!seen.has_verdict()) return Trouble{Obstacle::interrupted, "the program had not ended when this was written"};
  if (asked.options.under_sanitizer()) return obstacle_under_sanitizer(seen);
  if (auto trap = placement_trap(seen)) return trap;
  if (!seen.proof_failure.empty())
    return Trouble{Obstacle::detector_failed, std::string(asked.options.counts() ? "counting" : "the guard heap") +
                                                  " is not working in a process of the program: " + seen.proof_failure};
  if (seen.undelivered_faults != 0)
    return Trouble{Obstacle::detector_failed, fmt::format("{} could not be reported, as happens when a process has no "
                                                          "file descriptor left, or has changed its network",
                                                          counted(seen.undelivered_faults, "fault"))};
  if (seen.unheard_processes != 0 && !(seen.shortage && failed_by_itself(seen)))
    return Trouble{Obstacle::detector_failed,
                   counted(seen.unheard_processes, "process", "processes") +
                       " could not report its memory to the end, as happens when one has no "
                       "file descriptor left or has changed its network, or memprobe was stopped"};
  if (auto interrupted = interruption(seen)) return interrupted;
  if (seen.lost_batches != 0)
    return Trouble{Obstacle::detector_failed,
                   counted(seen.lost_batches, "message") + " of the program's counts did not arrive"};
  if (seen.skipped_counts != 0 && asked.options.counts())
    return Trouble{
        Obstacle::detector_failed,
        "some blocks went uncounted, as a thread of the program kept memprobe's lock or had no memory for a message"};
  if (!seen.unwatched.empty()) return Trouble{Obstacle::not_watched, describe_unwatched(seen)};
  if (seen.watched_processes == 0 && seen.partial)
    return Trouble{Obstacle::not_watched, "none of the program's processes has loaded LibTorch yet"};
  if (seen.watched_processes == 0) {
    return Trouble{
        Obstacle::not_watched,
        fmt::format("nothing was watched: the program {}, and none of its processes loaded LibTorch. One "
                    "that is linked statically, is setuid, or runs on another host or in a container, is out of reach",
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
  if (asked.options.records && seen.recording.empty() && !seen.partial)
    return Trouble{Obstacle::detector_failed,
                   "--record works through Python's torch package, which no process of the program imported, so no "
                   "plan was written"};
  return obstacle_in_counts(asked, seen);
}

}  // namespace memprobe

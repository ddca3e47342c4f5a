#include "supervisor/inspect/inspect.h"

#include <fmt/format.h>
#include <sys/resource.h>
#include <unistd.h>

#include "common/base/errors.h"
#include "common/base/numbers.h"
#include "supervisor/heap/image/core_image.h"
#include "supervisor/inspect/inspect_judge.h"
#include "supervisor/process/foreground.h"
#include "supervisor/program/job_meter.h"
#include "supervisor/program/job_processes.h"
#include "supervisor/program/looks/readers.h"

namespace memprobe {
namespace {

constexpr std::size_t kMostWatchLooks = 24;
/// Beyond the least number of looks, a watch reads for no more than this share of its time.
constexpr double kMostReadingShare = 0.1;
/// The job has the first claim to a core that both want.
constexpr int kWatchNiceness = 5;

void finish_all(Readers& readers) {
  for (readers.advance(); !readers.is_idle(); readers.advance()) wait_for(readers.wakeup());
}

std::int64_t number_in(const std::string& status, const char* key) {
  return static_cast<std::int64_t>(keyed_number(status, key).value_or(0));
}

bool is_alive(pid_t pid) {
  const std::string state = keyed_text(process_file(pid, "status"), "State").value_or("X");
  return !state.starts_with('Z') && !state.starts_with('X');
}

/// The processes of a job, in the order in which they were first seen.
class InspectedJob {
 public:
  InspectedJob(pid_t root, bool has_children) : root_(root), has_children_(has_children) {}

  /// Unless it is `in_a_hurry`, it reads one process at a time.
  void look(bool in_a_hurry) {
    for (const pid_t pid : members()) {
      add_look(pid);
      if (!in_a_hurry) finish_all(readers_);
    }
    finish_all(readers_);
    for (auto& [process, layout] : processes_) process.has_ended = !is_the_same(process.pid, layout);
  }

  [[nodiscard]] bool has_ended() const { return processes_.empty() || processes_[0].first.has_ended; }
  [[nodiscard]] bool has_python() const {
    return std::ranges::any_of(processes_, [](const auto& one) { return !one.first.looks.empty(); });
  }

  std::vector<Result> results(const InspectOptions& options) {
    const std::vector<pid_t> pids = members();
    for (const AnonymousPages& pages : anonymous_pages_of(pids)) {
      for (auto& [process, layout] : processes_)
        process.own_bytes = process.pid == pages.pid && pids.size() > 1 ? pages.own_bytes : process.own_bytes;
    }
    std::vector<Result> results;
    for (const auto& [process, layout] : processes_) {
      const bool is_root = results.empty();
      if (is_root && process.has_ended && process.looks.empty())
        throw CannotCheck(fmt::format("process {} ended while it was read", root_));
      if (is_root || (process.has_ended ? process.looks.size() >= kLeastWatchLooks : !is_starting(process)))
        results.push_back(judge_inspected(process, options, has_python() || !is_root));
    }
    if (results.empty()) throw CannotCheck(fmt::format("process {} ended while it was read", root_));
    if (const std::optional<std::int64_t> bytes = job_bytes_of(pids); bytes && !pids.empty())
      results[0].metrics.update({{"job_bytes", *bytes}, {"processes", pids.size()}});
    return results;
  }

 private:
  static bool is_the_same(pid_t pid, const std::string& layout) { return is_alive(pid) && layout_of(pid) == layout; }
  static bool is_starting(const InspectedProcess& process) {
    return process.looks.empty() && process.failure.trouble == LookTrouble::no_interpreter;
  }

  /// memprobe itself may be among the descendants.
  [[nodiscard]] std::vector<pid_t> members() const {
    std::vector<pid_t> pids = has_children_ ? descendants_of(root_) : std::vector<pid_t>();
    std::erase(pids, getpid());
    if (is_alive(root_)) pids.insert(pids.begin(), root_);
    return pids;
  }

  InspectedProcess& process_with(pid_t pid) {
    const std::string layout = layout_of(pid);
    for (auto& [process, its_layout] : processes_) {
      if (process.pid == pid && its_layout == layout) return process;
    }
    const pid_t parent = pid == root_ ? 0 : parent_of(pid).value_or(0);
    return processes_.emplace_back(InspectedProcess{pid, parent, shown_command_of(pid)}, layout).first;
  }

  void add_look(pid_t pid) {
    InspectedProcess& process = process_with(pid);
    const auto seconds = std::make_shared<double>();
    const auto plan = [=, this] {
      *seconds = seconds_since(started_);
      const std::string status = process_file(pid, "status");
      return LookRequest{.whole = WholeLook{.kernel = {number_in(status, "VmRSS"), number_in(status, "RssFile")}}};
    };
    // What was read of a process that was ending is incomplete.
    const auto finish = [=, this, &process, layout = layout_of(pid)](LookResult result) {
      if (!result.heap)
        process.failure = std::move(result);
      else if (is_the_same(pid, layout))
        process.looks.push_back({*seconds, *std::move(result.heap), seconds_since(started_) - *seconds});
    };
    readers_.add({.pid = pid, .plan = plan, .finish = finish});
  }

  pid_t root_;
  bool has_children_;
  Clock::time_point started_ = Clock::now();
  std::deque<std::pair<InspectedProcess, std::string>> processes_;  ///< each with its layout, which an exec changes
  Readers readers_;
};

/// The last look is to end with the watch. Looks that are late still keep their distance, since growth between two
/// that follow at once would seem to have stopped.
void watch(InspectedJob& job, double seconds) {
  const Clock::time_point started = Clock::now();
  setpriority(PRIO_PROCESS, 0, std::max(getpriority(PRIO_PROCESS, 0), kWatchNiceness));
  job.look(false);
  const double cost = seconds_since(started);
  const auto looks = static_cast<std::size_t>(
      std::clamp<double>(kMostReadingShare * seconds / cost, kLeastWatchLooks, kMostWatchLooks));
  const double gaps = static_cast<double>(looks - 1);
  double least_cost = cost;
  for (std::size_t look = 1; look < looks && !job.has_ended() && job.has_python(); ++look) {
    const double due = std::max((seconds - cost) * static_cast<double>(look) / gaps,
                                seconds_since(started) + std::max(seconds / gaps / 2 - least_cost, 0.0));
    while (seconds_since(started) < due) wait_for({.deadline = seconds_from_now(due - seconds_since(started))});
    job.look(false);
    least_cost = std::min(least_cost, seconds_since(started) - due);
  }
}

std::string words_for_gaps(const heap::CoreImage& core) {
  Words gaps;
  if (core.missing_bytes() != 0)
    gaps.push_back(
        fmt::format("the core file is cut off, and lacks {}; raise ulimit -c, or the limits of "
                    "systemd-coredump",
                    roughly_size(core.missing_bytes())));
  if (const Words lost = core.lost_files(); !lost.empty())
    gaps.push_back("a core file needs the files that its process ran, and these are missing or have changed: " +
                   first_few(lost, 3) + ". Inspect it on the machine or in the image where it was written");
  return join(gaps, "; ");
}

/// Where a part is missing, what that held would seem to be native code's, so the look is no pass.
Result inspect_core(const InspectOptions& options) {
  const heap::CoreImage core(options.core);
  InspectedProcess process{core.pid(), 0, core.command()};
  Readers readers;
  readers.add({.pid = core.pid(),
               .image = &core,
               .plan = [] { return LookRequest{.whole = WholeLook{.may_change = false}}; },
               .finish = [&](LookResult result) { process.failure = std::move(result); }});
  finish_all(readers);
  if (process.failure.heap) process.looks.push_back({0, *process.failure.heap});
  Result result = judge_inspected(process, options, false);
  const std::string gaps = words_for_gaps(core);
  const bool lacks_torch = std::ranges::any_of(core.lost_files(), [](const std::string& file) {
    return matches_any("*/libc10* */libtorch* */_multiarray_umath*", file);
  });
  if (!gaps.empty() && (!result.heap || core.missing_bytes() != 0 || lacks_torch)) {
    result.status = Status::error;
    result.obstacle = Obstacle::failed;
    result.reason = gaps;
  } else if (!gaps.empty()) {
    result.notes.push_back(gaps);
  }
  return result;
}

}  // namespace

std::vector<Result> inspect(const InspectOptions& options) {
  if (!options.pid) return {inspect_core(options)};
  // A thread's number stands for its process.
  const auto root = static_cast<pid_t>(number_in(process_file(*options.pid, "status"), "Tgid"));
  if (root == 0)
    throw CannotCheck(
        fmt::format("there is no process {} here. One in a container has another pid outside it, which "
                    "ps or docker top shows",
                    *options.pid));
  if (!is_alive(root)) throw CannotCheck(fmt::format("process {} has ended, and its memory is gone", root));
  InspectedJob job(root, options.has_children);
  options.watch_seconds ? watch(job, *options.watch_seconds) : job.look(true);
  return job.results(options);
}

void compare_with_saved(const std::vector<SavedHeap>& saved, std::vector<Result>& results) {
  for (Result& result : results) {
    if (!result.heap) continue;
    const auto likeness = [&](const SavedHeap& one) {
      const bool is_same_program = one.id.substr(0, one.id.rfind('#')) == result.id;
      const bool are_both_first = &one == saved.data() && !result.params.contains("parent_pid");
      return std::tuple(is_same_program && one.pid == result.params.at("pid"), is_same_program,
                        are_both_first || (saved.size() == 1 && results.size() == 1));
    };
    const SavedHeap& best = *std::ranges::max_element(saved, {}, likeness);
    if (likeness(best) == std::tuple(false, false, false)) {
      result.notes.push_back(fmt::format("the baseline has no process like {}", result.title));
      continue;
    }
    std::vector<HeapHolder>& holders = result.heap->holders;
    std::erase_if(holders, [](const HeapHolder& one) { return one.amount.bytes == 0; });
    for (HeapHolder& one : holders) one.change_bytes.reset();
    add_changes(best.holders, holders);
    holders = listed_holders(std::move(holders));
    result.metrics["baseline_resident_bytes"] = best.resident_bytes;
    result.summary = replaced(result.summary, " resident",
                              fmt::format(" resident, where the baseline has {}", roughly_size(best.resident_bytes)));
  }
}

}  // namespace memprobe

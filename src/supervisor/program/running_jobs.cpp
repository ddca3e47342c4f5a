#include "supervisor/program/running_jobs.h"

#include <fmt/format.h>
#include <sys/socket.h>
#include <unistd.h>

#include <map>

#include "common/base/errors.h"
#include "common/base/files.h"
#include "common/base/numbers.h"
#include "common/protocol/channel.h"
#include "memprobe/program.h"
#include "supervisor/program/job_processes.h"

namespace memprobe {
namespace {

constexpr const char* kHowToStart = "start it as: memprobe run --leaks -- COMMAND...";
constexpr int kSecondsForReport = 120;

struct RunningJob {
  std::string socket_name;
  uid_t user = 0;
};

using RunningJobs = std::map<pid_t, RunningJob>;

/// By the pid of the keeper, which is the parent of the supervisor. A socket's name may be anyone's choice, and its pid
/// that of another namespace, so the kernel is asked who listens.
RunningJobs running_jobs() {
  RunningJobs jobs;
  for (const std::string& line : split(read_file("/proc/net/unix").value_or(""), '\n')) {
    const std::size_t start = line.find(std::string(" @") + kSocketPrefix);
    if (start == std::string::npos) continue;
    const std::string name = line.substr(start + 2, line.find('@', start + 2) - start - 2);
    const UniqueFd socket = connect_to(name);
    ucred peer{};
    socklen_t size = sizeof peer;
    if (socket && getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.pid != 0)
      jobs[parent_of(peer.pid).value_or(0)] = {name, peer.uid};
  }
  return jobs;
}

/// The keeper adopts a job's orphans, so it is an ancestor of each of its processes.
std::optional<pid_t> keeper_of(pid_t pid, const RunningJobs& jobs) {
  for (; pid > 0; pid = parent_of(pid).value_or(0)) {
    if (jobs.contains(pid)) return pid;
  }
  return std::nullopt;
}

bool may_ask(const RunningJob& job) { return geteuid() == 0 || geteuid() == job.user; }

pid_t only_job_among(RunningJobs jobs) {
  std::erase_if(jobs, [](const auto& entry) { return !may_ask(entry.second); });
  if (jobs.empty()) throw CannotCheck(std::string("none of your jobs is running under memprobe; ") + kHowToStart);
  if (jobs.size() == 1) return jobs.begin()->first;
  std::string list = "several jobs are running, so give the pid of one:";
  for (const auto& [pid, job] : jobs) {
    list += fmt::format("\n  {}  {}", pid, abbreviate(shell_command(shown_command_of(pid)), 150));
  }
  throw UsageError(list);
}

}  // namespace

JobAnswer ask_running_job(std::optional<pid_t> pid, std::uint32_t format) {
  const RunningJobs jobs = running_jobs();
  const std::optional<pid_t> own = keeper_of(pid.value_or(getpid()), jobs);
  if (pid && process_file(*pid, "status").empty()) throw CannotCheck(fmt::format("there is no process {}", *pid));
  if (pid && !own)
    throw CannotCheck(
        fmt::format("process {0} is not running under memprobe, or only under compute-sanitizer. To see who holds its "
                    "memory, use: memprobe inspect {0}\nFor the lines that made it, {1}",
                    *pid, kHowToStart));
  const pid_t supervisor = own ? *own : only_job_among(jobs);
  const RunningJob& job = jobs.at(supervisor);
  if (!may_ask(job))
    throw CannotCheck(fmt::format("the job is that of user {}, and only that user and root may ask", job.user));

  const struct {
    pid_t sender = getpid();
    InquiryRecord record;
  } question{.record = {.format = format}};
  constexpr timeval kPatience{.tv_sec = kSecondsForReport};
  const UniqueFd socket = connect_to(job.socket_name);
  std::string answer;
  ssize_t count = -1;
  if (socket && setsockopt(socket.get(), SOL_SOCKET, SO_RCVTIMEO, &kPatience, sizeof kPatience) == 0 &&
      write_all(socket.get(), {reinterpret_cast<const char*>(&question), sizeof question}) &&
      shutdown(socket.get(), SHUT_WR) == 0) {
    for (std::array<char, 65'536> more{}; (count = read(socket.get(), more.data(), more.size())) > 0;)
      answer.append(more.data(), static_cast<std::size_t>(count));
  }
  if (count != 0 || answer.size() < 2 || answer[answer.size() - 2] != 0)
    throw CannotCheck(fmt::format(
        "memprobe in process {} did not answer. It may have ended, be stopped, or be of another version", supervisor));
  return {answer.back(), answer.substr(0, answer.size() - 2)};
}

}  // namespace memprobe

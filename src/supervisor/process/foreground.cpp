#include "supervisor/process/foreground.h"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <filesystem>

#include "common/base/descriptor_message.h"
#include "common/base/numbers.h"
#include "supervisor/process/keeper.h"

namespace memprobe {

ForegroundProcess::ForegroundProcess(const Command& command, const std::string& folder) {
  block_passed_signals();  // for good, so that a late one does not cost the report
  Channel& requests = keeper()->requests;
  const StartJob request{command.arguments,   command.environment, command.output_to_stderr, command.has_stdin, folder,
                         command.output_file, command.sandbox};
  const auto answer = requests.send(to_bytes(KeeperRequest(request))) ? requests.receive() : std::nullopt;
  const auto started = from_bytes<StartedJob>(answer.value_or(""));
  pid_ = started.pid;
  if (pid_ > 0) return;
  if (!started.why_no_sandbox.empty())
    throw CannotCheck("the job was not started, since what it writes and sends could not be kept from lasting: " +
                      started.why_no_sandbox +
                      ". That needs Linux 5.12 and user namespaces, which Docker allows with --privileged. In a "
                      "container that you will throw away, --allow-write / --allow-network runs it without");
  if (pid_ == -EAGAIN) throw CannotCheck(Obstacle::busy_machine, with_errno("cannot start a process", EAGAIN));
  const bool is_script = command.arguments[0].ends_with(".py");
  throw CannotCheck(with_errno("cannot start " + quote(command.arguments[0]), -pid_) +
                    (is_script ? "; put python before a script's name" : ""));
}

int ForegroundProcess::signal_fd() const { return keeper()->news.get(); }

std::optional<int> ForegroundProcess::exit_status() const {
  eventfd_t changes = 0;
  eventfd_read(signal_fd(), &changes);
  const int status = keeper()->state->wait_status;
  return status >= 0 ? std::optional(status) : std::nullopt;
}

void ForegroundProcess::pass_signals_to(pid_t program) { keeper()->state->signalled = program; }

std::optional<Clock::time_point> ForegroundProcess::told_to_stop_at() const {
  const Clock::time_point time = keeper()->state->told_to_stop_at;
  return time != Clock::time_point() && seconds_since(time) <= kMostSecondsToStop ? std::optional(time) : std::nullopt;
}

int ForegroundProcess::signal_from_outside() const { return keeper()->state->signal_from_outside; }

pid_t root_of_job() { return keeper() != nullptr ? keeper()->pid : getpid(); }

UniqueFd open_memory_of(pid_t pid) {
  UniqueFd memory(open(("/proc/" + std::to_string(pid) + "/mem").c_str(), O_RDONLY | O_CLOEXEC));
  const int error = errno;
  if (memory || keeper() == nullptr || !keeper()->requests.send(to_bytes(KeeperRequest(OpenMemory{pid}))))
    return memory;
  const auto opened = DescriptorMessage<1>::receive(keeper()->requests.fd());
  errno = error;
  return opened ? UniqueFd(opened->front()) : UniqueFd();
}

std::vector<pid_t> descendants_of(pid_t ancestor) {
  std::multimap<pid_t, pid_t> children;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    const auto pid = read_integer(entry.path().filename().string());
    if (pid == getpid() && keeper() != nullptr) continue;
    const std::string status = pid ? read_file(entry.path() / "status").value_or("") : "";
    if (const auto parent = keyed_number(status, "PPid");
        parent && !keyed_text(status, "State").value_or("").starts_with('Z'))
      children.emplace(static_cast<pid_t>(*parent), static_cast<pid_t>(*pid));
  }
  std::vector<pid_t> found{ancestor};
  for (std::size_t i = 0; i < found.size(); ++i) {
    const auto [first, last] = children.equal_range(found[i]);
    for (auto child = first; child != last; ++child) found.push_back(child->second);
  }
  found.erase(found.begin());
  return found;
}

}  // namespace memprobe

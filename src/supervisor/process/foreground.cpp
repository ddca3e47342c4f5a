#include "supervisor/process/foreground.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>

#include "common/base/errors.h"
#include "common/base/numbers.h"
#include "common/protocol/channel.h"
#include "supervisor/process/installation.h"

namespace memprobe {
namespace {

constexpr std::array kPassedOn{SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM};
/// The supervisor changes what these do.
constexpr std::array kChanged{SIGPIPE, SIGXFSZ, SIGCHLD};

struct InheritedSignals {
  sigset_t blocked;
  sigset_t ignored;
};
InheritedSignals inherited_signals{};

/// Runs between fork and exec. It writes errno to `failure` if that fails.
[[noreturn]] void exec_in_foreground(const Command& command, int failure) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  for (const int number : kChanged)
    std::signal(number, sigismember(&inherited_signals.ignored, number) == 1 ? SIG_IGN : SIG_DFL);
  sigprocmask(SIG_SETMASK, &inherited_signals.blocked, nullptr);
  if (command.output_to_stderr) dup2(STDERR_FILENO, STDOUT_FILENO);
  if (!command.has_stdin) {
    close(STDIN_FILENO);
    open("/dev/null", O_RDONLY);  // it gets the lowest descriptor
  }
  for (const auto& [name, value] : command.environment) setenv(name.c_str(), value.c_str(), 1);
  std::vector<char*> arguments;
  arguments.reserve(command.arguments.size() + 1);
  for (const std::string& word : command.arguments) arguments.push_back(const_cast<char*>(word.c_str()));
  arguments.push_back(nullptr);
  execvp(arguments[0], arguments.data());
  const int error = errno;
  write_all(failure, {reinterpret_cast<const char*>(&error), sizeof error});
  _exit(127);
}

std::pair<UniqueFd, UniqueFd> make_pipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw CannotCheck(with_errno("cannot make a pipe", errno));
  return {UniqueFd(ends[0]), UniqueFd(ends[1])};
}

}  // namespace

void remember_inherited_signals() {
  sigprocmask(SIG_BLOCK, nullptr, &inherited_signals.blocked);
  for (const int number : kChanged) {
    struct sigaction action {};
    if (sigaction(number, nullptr, &action) == 0 && action.sa_handler == SIG_IGN)
      sigaddset(&inherited_signals.ignored, number);
  }
}

ForegroundProcess::ForegroundProcess(const Command& command) {
  // They stay blocked for good, so that a late one does not cost the report.
  sigset_t taken;
  sigemptyset(&taken);
  for (const int number : kPassedOn) sigaddset(&taken, number);
  sigaddset(&taken, SIGCHLD);
  sigprocmask(SIG_BLOCK, &taken, nullptr);
  signals_ = UniqueFd(signalfd(-1, &taken, SFD_CLOEXEC | SFD_NONBLOCK));
  if (!signals_) throw CannotCheck(with_errno("cannot wait for signals", errno));
  prctl(PR_SET_CHILD_SUBREAPER, 1);

  auto [failure, failure_end] = make_pipe();
  pid_ = fork();
  if (pid_ < 0) throw CannotCheck(Obstacle::busy_machine, with_errno("cannot start a process", errno));
  if (pid_ == 0) exec_in_foreground(command, failure_end.get());
  failure_end = {};
  if (int error = 0; read(failure.get(), &error, sizeof error) == sizeof error) {
    waitpid(pid_, nullptr, 0);
    const bool is_script = command.arguments[0].ends_with(".py");
    throw CannotCheck(with_errno("cannot start " + quote(command.arguments[0]), error) +
                      (is_script ? "; put python before a script's name" : ""));
  }
  start_witness();
}

ForegroundProcess::~ForegroundProcess() { end_witness(); }

/// It has the signals blocked as they are here. Without it, all are passed on.
void ForegroundProcess::start_witness() {
  auto [ours, theirs] = socket_pair(SOCK_STREAM);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, theirs.get(), STDIN_FILENO);
  std::string name = "signal-witness";
  const std::array<char*, 2> arguments{name.data(), nullptr};
  if (posix_spawn(&witness_, helper_path(name).c_str(), &actions, nullptr, arguments.data(), &arguments[1]) != 0)
    witness_ = 0;
  posix_spawn_file_actions_destroy(&actions);
  witness_socket_ = std::move(ours);
}

void ForegroundProcess::end_witness() {
  if (witness_ == 0) return;
  kill(witness_, SIGKILL);
  waitpid(std::exchange(witness_, 0), nullptr, 0);
}

bool ForegroundProcess::was_sent_to_the_group(int number) const {
  constexpr int kPatienceMilliseconds = 5000;
  auto byte = static_cast<char>(number);
  pollfd answer{witness_socket_.get(), POLLIN};
  return send(answer.fd, &byte, 1, MSG_NOSIGNAL) == 1 && poll(&answer, 1, kPatienceMilliseconds) == 1 &&
         recv(answer.fd, &byte, 1, 0) == 1 && byte != 0;
}

std::optional<int> ForegroundProcess::exit_status() {
  for (signalfd_siginfo sent{}; read(signals_.get(), &sent, sizeof sent) == sizeof sent;) {
    const auto number = static_cast<int>(sent.ssi_signo);
    if (number == SIGCHLD) continue;
    signal_from_outside_ = number;
    if (!wait_status_ && !was_sent_to_the_group(number)) kill(program_ != 0 ? program_ : pid_, number);
  }
  int status = 0;
  for (pid_t ended = 0; (ended = waitpid(-1, &status, WNOHANG)) > 0;) {
    if (ended == pid_) wait_status_ = status;
    if (ended == witness_) witness_ = 0;
  }
  if (wait_status_) end_witness();
  return wait_status_;
}

std::vector<pid_t> descendants_of(pid_t ancestor) {
  std::multimap<pid_t, pid_t> children;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    const auto pid = read_integer(entry.path().filename().string());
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

#include "supervisor/process/keeper.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>
#include <spawn.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <climits>
#include <filesystem>

#include "common/base/descriptor_message.h"
#include "common/base/names.h"
#include "supervisor/process/installation.h"

namespace memprobe {
namespace {

constexpr int kExitWithoutReport = 3;
constexpr std::array kPassedOn{SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM};
/// The supervisor changes what these do.
constexpr std::array kChanged{SIGPIPE, SIGXFSZ, SIGCHLD};

struct InheritedSignals {
  sigset_t blocked;
  sigset_t ignored;
};
InheritedSignals inherited_signals{};

/// Runs between fork and exec. It writes a StartedJob to `failure` if that fails.
[[noreturn]] void exec_in_foreground(const StartJob& command, int failure) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  for (const int number : kChanged)
    std::signal(number, sigismember(&inherited_signals.ignored, number) == 1 ? SIG_IGN : SIG_DFL);
  sigprocmask(SIG_SETMASK, &inherited_signals.blocked, nullptr);
  if (command.output_to_stderr) dup2(STDERR_FILENO, STDOUT_FILENO);
  if (!command.output_file.empty()) {
    const UniqueFd file(open(command.output_file.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600));
    for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) dup2(file.get(), stream);
  }
  try {
    if (!command.sandbox.scratch.empty()) enter_sandbox(command.sandbox);
  } catch (const CannotCheck& error) {
    write_all(failure, to_bytes(StartedJob{-EPERM, error.what()}));
    _exit(127);
  }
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
  write_all(failure, to_bytes(StartedJob{-errno}));
  _exit(127);
}

std::optional<KeeperLink> link_to_keeper;

/// An idle process in the job's group. A signal that reaches it too has reached the program already. It has the signals
/// blocked as they are here. Without it, all are passed on.
class Witness {
 public:
  Witness() {
    auto [ours, theirs] = socket_pair(SOCK_STREAM);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, theirs.get(), STDIN_FILENO);
    std::string name = "signal-witness";
    const std::array<char*, 2> arguments{name.data(), nullptr};
    if (posix_spawn(&pid, helper_path(name).c_str(), &actions, nullptr, arguments.data(), &arguments[1]) != 0) pid = 0;
    posix_spawn_file_actions_destroy(&actions);
    socket_ = std::move(ours);
  }
  Witness(const Witness&) = delete;
  Witness& operator=(const Witness&) = delete;

  ~Witness() {
    if (pid != 0 && kill(pid, SIGKILL) == 0) waitpid(pid, nullptr, 0);
  }

  [[nodiscard]] bool saw(int number) const {
    constexpr int kPatienceMilliseconds = 5000;
    auto byte = static_cast<char>(number);
    pollfd answer{socket_.get(), POLLIN};
    return send(answer.fd, &byte, 1, MSG_NOSIGNAL) == 1 && poll(&answer, 1, kPatienceMilliseconds) == 1 &&
           recv(answer.fd, &byte, 1, 0) == 1 && byte != 0;
  }

  pid_t pid = 0;  ///< 0 once it has been reaped

 private:
  UniqueFd socket_;
};

class Keeper {
 public:
  /// The link's pid is the supervisor's.
  Keeper(KeeperLink link, UniqueFd signals) : link_(std::move(link)), signals_(std::move(signals)) {}

  [[noreturn]] void run() {
    constexpr int kMillisecondsBetweenLooksAtJupyter = 1000;
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    while (!supervisor_status_ || is_job_running()) {
      std::array<pollfd, 2> watched{{{signals_.get(), POLLIN}, {link_.requests.fd(), POLLIN}}};
      poll(watched.data(), watched.size(), jupyter_ != 0 ? kMillisecondsBetweenLooksAtJupyter : -1);
      take_signals();
      if (watched[1].revents != 0) take_request();
      reap();
      end_kernel_without_jupyter();
    }
    leave(*supervisor_status_);
  }

 private:
  [[nodiscard]] bool is_job_running() const { return job_ != 0 && link_.state->wait_status < 0; }

  void signal_job(int number) const {
    const pid_t chosen = link_.state->signalled;
    if (is_job_running()) kill(chosen != 0 ? chosen : job_, number);
  }

  /// Before the job has started, they are the supervisor's.
  void take_signals() {
    for (signalfd_siginfo sent{}; read(signals_.get(), &sent, sizeof sent) == sizeof sent;) {
      const auto number = static_cast<int>(sent.ssi_signo);
      if (number == SIGCHLD) continue;
      link_.state->signal_from_outside = number;
      const Clock::time_point earlier = link_.state->told_to_stop_at;
      if ((number == SIGTERM || number == SIGINT) &&
          (earlier == Clock::time_point() || seconds_since(earlier) > kMostSecondsToStop))
        link_.state->told_to_stop_at = Clock::now();
      if (job_ == 0 && !supervisor_status_) kill(link_.pid, number);
      if (is_job_running() && !(witness_ && witness_->saw(number))) signal_job(number);
    }
  }

  void take_request() {
    const std::optional<std::string> bytes = link_.requests.receive();
    if (!bytes) return void(link_.requests = {});
    const auto request = from_bytes<KeeperRequest>(*bytes);
    if (const auto* job = std::get_if<StartJob>(&request)) return void(link_.requests.send(to_bytes(start(*job))));
    const UniqueFd memory(
        open(fmt::format("/proc/{}/mem", std::get<OpenMemory>(request).pid).c_str(), O_RDONLY | O_CLOEXEC));
    if (!memory || !DescriptorMessage<1>::send(link_.requests.fd(), {memory.get()}))
      send(link_.requests.fd(), "", 1, MSG_NOSIGNAL);
  }

  StartedJob start(const StartJob& job) {
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) return {-errno};
    const UniqueFd failure(ends[0]);
    UniqueFd failure_end(ends[1]);
    const pid_t pid = fork();
    if (pid < 0) return {-errno};
    if (pid == 0) exec_in_foreground(job, failure_end.get());
    failure_end = {};
    std::array<char, PIPE_BUF> said{};
    if (const ssize_t count = read(failure.get(), said.data(), said.size()); count > 0) {
      waitpid(pid, nullptr, 0);
      return from_bytes<StartedJob>({said.data(), static_cast<std::size_t>(count)});
    }
    job_ = pid;
    folder_ = job.folder;
    link_.state->wait_status = -1;
    link_.state->signalled = 0;
    // One that came while the supervisor was asking has ended nothing yet.
    if (const int early = link_.state->signal_from_outside) signal_job(early);
    try {
      link_.state->witness = witness_.emplace().pid;
    } catch (const CannotCheck&) {
      witness_.reset();
    }
    return {pid};
  }

  void reap() {
    int status = 0;
    for (pid_t ended = 0; (ended = waitpid(-1, &status, WNOHANG)) > 0;) {
      if (witness_ && ended == witness_->pid) witness_->pid = 0;
      if (ended == link_.pid && !supervisor_status_) note_end_of_supervisor(status);
      if (ended != job_ || !is_job_running()) continue;
      witness_.reset();
      link_.state->wait_status = status;
      eventfd_write(link_.news.get(), 1);
    }
  }

  void note_end_of_supervisor(int status) {
    supervisor_status_ = status;
    const bool was_interrupted =
        job_ == 0 && WIFSIGNALED(status) && std::ranges::count(kPassedOn, WTERMSIG(status)) != 0;
    if (was_interrupted || (WIFEXITED(status) && !is_job_running())) return;
    supervisor_status_ = W_EXITCODE(kExitWithoutReport, 0);
    write_all(STDERR_FILENO,
              fmt::format("memprobe: its supervising process {}, so there will be no report{}\n",
                          describe_wait_status(status), is_job_running() ? ". The program goes on" : ""));
  }

  /// A kernel ends itself when its parent, Jupyter, has gone. Below memprobe it cannot tell.
  void end_kernel_without_jupyter() {
    constexpr double kSecondsUntilKill = 5;
    if (jupyter_ == 0 || getppid() == jupyter_ || !is_job_running()) return;
    if (orphaned_at_ && seconds_since(*orphaned_at_) > kSecondsUntilKill) signal_job(SIGKILL);
    if (orphaned_at_) return;
    orphaned_at_ = Clock::now();
    signal_job(link_.state->signal_from_outside = SIGTERM);
  }

  [[noreturn]] void leave(int status) const {
    std::error_code ignored;
    if (!folder_.empty()) std::filesystem::remove_all(folder_, ignored);
    if (WIFSIGNALED(status)) {
      std::raise(WTERMSIG(status));
      sigprocmask(SIG_SETMASK, &inherited_signals.blocked, nullptr);
    }
    _exit(WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status));
  }

  KeeperLink link_;
  UniqueFd signals_;
  std::optional<int> supervisor_status_;
  pid_t job_ = 0;
  std::string folder_;
  std::optional<Witness> witness_;
  /// Its parent, if that says that it is Jupyter.
  pid_t jupyter_ = environment_variable("JPY_PARENT_PID") == std::to_string(getppid()) ? getppid() : 0;
  std::optional<Clock::time_point> orphaned_at_;
};

}  // namespace

void remember_inherited_signals() {
  sigprocmask(SIG_BLOCK, nullptr, &inherited_signals.blocked);
  for (const int number : kChanged) {
    struct sigaction action {};
    if (sigaction(number, nullptr, &action) == 0 && action.sa_handler == SIG_IGN)
      sigaddset(&inherited_signals.ignored, number);
  }
}

sigset_t block_passed_signals() {
  sigset_t taken;
  sigemptyset(&taken);
  for (const int number : kPassedOn) sigaddset(&taken, number);
  sigaddset(&taken, SIGCHLD);
  sigprocmask(SIG_BLOCK, &taken, nullptr);
  return taken;
}

KeeperLink* keeper() { return link_to_keeper ? &*link_to_keeper : nullptr; }

void split_off_supervisor() {
  auto [keepers, supervisors] = socket_pair(SOCK_STREAM);
  const sigset_t taken = block_passed_signals();
  UniqueFd signals(signalfd(-1, &taken, SFD_CLOEXEC | SFD_NONBLOCK));
  UniqueFd news(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  void* pages = mmap(nullptr, sizeof(JobState), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (!signals || !news || pages == MAP_FAILED) throw CannotCheck(with_errno("cannot wait for signals", errno));
  auto* state = new (pages) JobState;
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child < 0) throw CannotCheck(Obstacle::busy_machine, with_errno("cannot start a process", errno));
  if (child != 0) {
    supervisors = {};
    Keeper({child, Channel(std::move(keepers)), std::move(news), state}, std::move(signals)).run();
  }
  if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() != parent) _exit(kExitWithoutReport);
  sigprocmask(SIG_SETMASK, &inherited_signals.blocked, nullptr);
  link_to_keeper = {parent, Channel(std::move(supervisors)), std::move(news), state};
}

}  // namespace memprobe

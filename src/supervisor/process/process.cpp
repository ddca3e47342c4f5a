#include "supervisor/process/process.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/personality.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <thread>

#include "common/base/errors.h"
#include "supervisor/process/interrupt.h"

namespace memprobe {
namespace {

constexpr std::size_t kTailBytes = 32'768;

Words environment_for(const Command& command) {
  Words entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text(*entry);
    if (!command.environment.contains(text.substr(0, text.find('=')))) entries.push_back(text);
  }
  for (const auto& [name, value] : command.environment) {
    if (!value.empty()) entries.push_back(join({name, value}, "="));
  }
  return entries;
}

std::vector<char*> c_strings(Words& words) {
  std::vector<char*> pointers;
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

/// Runs between vfork and exec, so it makes only signal-safe calls. `sources` become descriptors 0, 1, 2...
[[noreturn]] void exec_child(const char* program, char* const* arguments, char* const* environment,
                             std::vector<int>& sources) {
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  for (const int number : {SIGINT, SIGTERM, SIGPIPE, SIGCHLD}) std::signal(number, SIG_DFL);
  // A fault whose signal is blocked kills the process without running its handler.
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  std::signal(SIGTTOU, SIG_IGN);  // its group is not the terminal's, and may still write there
  const auto count = static_cast<int>(sources.size());
  for (int& source : sources) {
    const int output = sources[STDERR_FILENO];
    source = fcntl(source, F_DUPFD_CLOEXEC, count);
    if (source >= 0) continue;
    write_all(output, "there are too many open files; raise ulimit -n\n");
    _exit(127);
  }
  for (int target = 0; target < count; ++target) dup2(sources[static_cast<std::size_t>(target)], target);
  execve(program, arguments, environment);
  write_all(STDERR_FILENO, "it could not be executed\n");
  _exit(127);
}

/// The C library's own calls would change every thread, which a child of vfork must not try.
bool become(uid_t user, gid_t group) {
  return syscall(SYS_setgroups, 0, nullptr) == 0 && syscall(SYS_setresgid, group, group, group) == 0 &&
         syscall(SYS_setresuid, user, user, user) == 0;
}

/// posix_spawn cannot tie a child's life to ours, and fork would copy every page table first.
[[gnu::noinline]] pid_t spawn(const Command& command, const char* program, char* const* arguments,
                              char* const* environment, std::vector<int>& sources) {
  // NOLINTBEGIN(clang-analyzer-*): the child makes only system calls before exec
  const pid_t pid = vfork();
  if (pid == 0 && command.fixed_addresses) personality(ADDR_NO_RANDOMIZE);
  if (pid == 0 && command.user && !become(command.user->first, command.user->second)) _exit(127);
  if (pid == 0) exec_child(program, arguments, environment, sources);
  // NOLINTEND(clang-analyzer-*)
  return pid;
}

}  // namespace

Clock::time_point seconds_from_now(double seconds) {
  return Clock::now() +
         std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(std::min(seconds, 1e9)));
}

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

void Wakeup::add(const Wakeup& other) {
  fds.insert(fds.end(), other.fds.begin(), other.fds.end());
  deadline = std::min(deadline, other.deadline);
}

void wait_for(const Wakeup& wakeup) {
  std::vector<pollfd> watched{{interrupt_fd(), POLLIN, 0}};
  for (const int fd : wakeup.fds) {
    if (fd >= 0) watched.push_back({fd, POLLIN, 0});
  }
  const auto left = std::min(wakeup.deadline, seconds_from_now(60)) - Clock::now();
  const auto milliseconds = static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(left).count());
  poll(watched.data(), watched.size(), std::max(milliseconds, 0));
  throw_if_interrupted();
}

bool is_readable(int fd) {
  pollfd watched{fd, POLLIN, 0};
  return poll(&watched, 1, 0) > 0;
}

Process::Process(const Command& command) : grace_seconds_(command.grace_seconds) {
  const auto program = find_program(command.arguments.at(0));
  if (!program) throw CannotCheck("there is no program " + quote(command.arguments[0]));
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw CannotCheck(with_errno("cannot make a pipe", errno));
  output_ = UniqueFd(ends[0]);
  const UniqueFd write_end(ends[1]);
  fcntl(output_.get(), F_SETFL, O_NONBLOCK);
  const UniqueFd nothing(open("/dev/null", O_RDONLY | O_CLOEXEC));
  if (!nothing) throw CannotCheck(with_errno("cannot open /dev/null", errno));
  const int output = command.output_to_stderr ? STDERR_FILENO : write_end.get();
  std::vector<int> sources{nothing.get(), output, output};
  sources.insert(sources.end(), command.descriptors.begin(), command.descriptors.end());
  Words arguments = command.arguments;
  Words environment = environment_for(command);
  const auto argument_pointers = c_strings(arguments);
  const auto environment_pointers = c_strings(environment);

  prctl(PR_SET_CHILD_SUBREAPER, 1);  // orphans of the group come here, to be reaped with it
  pid_ = spawn(command, program->c_str(), argument_pointers.data(), environment_pointers.data(), sources);
  if (pid_ < 0) throw CannotCheck(Obstacle::busy_machine, with_errno("cannot start a process", errno));
  setpgid(pid_, pid_);
}

Process::~Process() {
  if (grace_seconds_ > 0 && !wait_status_) {
    kill(-pid_, SIGTERM);
    for (const auto deadline = seconds_from_now(grace_seconds_); !reap(WNOHANG) && Clock::now() < deadline;) {
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
  }
  kill(-pid_, SIGKILL);
  while (TEMP_FAILURE_RETRY(waitpid(-pid_, nullptr, 0)) > 0) {
  }
}

/// The child stays a zombie until the destructor, so that its group's id cannot go to another process.
bool Process::reap(int flags) {
  siginfo_t ended{};
  if (waitid(P_PID, static_cast<id_t>(pid_), &ended, WEXITED | WNOWAIT | flags) != 0 || ended.si_pid == 0) return false;
  wait_status_ = ended.si_code == CLD_EXITED ? W_EXITCODE(ended.si_status, 0) : W_EXITCODE(0, ended.si_status);
  return true;
}

bool Process::read_output() {
  if (!output_) return false;
  std::array<char, 65536> buffer;
  const ssize_t count = read(output_.get(), buffer.data(), buffer.size());
  if (count == 0) output_ = {};
  if (count <= 0) return false;
  output_tail_.append(buffer.data(), static_cast<std::size_t>(count));
  output_tail_.erase(0, output_tail_.size() - std::min(output_tail_.size(), kTailBytes));
  return true;
}

std::optional<int> Process::exit_status() {
  if (!wait_status_) reap(WNOHANG);
  return wait_status_;
}

std::optional<int> Process::wait_exit(Clock::time_point deadline) {
  while (!exit_status() && Clock::now() < deadline) {
    wait_for({{output_fd()}, seconds_from_now(0.002)});
    read_output();
  }
  return wait_status_;
}

int Process::end() {
  kill(-pid_, SIGKILL);
  while (!wait_status_ && !reap(0) && errno == EINTR) {
  }
  return wait_status_.value_or(W_EXITCODE(0, SIGKILL));
}

std::string Process::take_output() {
  for (int reads = 0; reads < 16 && read_output();) ++reads;
  return std::exchange(output_tail_, {});
}

Finished run_to_end(Command command, double timeout_seconds) {
  const UniqueFd answer(memfd_create("answer", MFD_CLOEXEC));
  if (!answer) throw CannotCheck(with_errno("cannot make a file in memory", errno));
  command.descriptors.insert(command.descriptors.begin(), answer.get());
  Process process(command);
  const auto status = process.wait_exit(seconds_from_now(timeout_seconds));
  return {status == 0, status, read_file("/proc/self/fd/" + std::to_string(answer.get())).value_or(""),
          process.take_output()};
}

std::optional<std::string> find_program(const std::string& name) {
  const auto runnable = [](const std::string& path) {
    struct stat status {};
    return stat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode) && access(path.c_str(), X_OK) == 0;
  };
  if (name.find('/') != std::string::npos) return runnable(name) ? std::optional(name) : std::nullopt;
  const std::string path = environment_variable("PATH");
  for (const std::string& folder : split(path.empty() ? "/usr/local/bin:/usr/bin:/bin" : path, ':')) {
    std::string candidate = join({folder.empty() ? "." : folder, name}, "/");
    if (runnable(candidate)) return candidate;
  }
  return std::nullopt;
}

}  // namespace memprobe

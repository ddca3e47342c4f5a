#include "supervisor/detectors/guard/program_task.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <random>

#include "common/base/errors.h"
#include "supervisor/detectors/guard/fault_log.h"
#include "supervisor/detectors/guard/memory_log.h"
#include "supervisor/detectors/guard/program_listener.h"
#include "supervisor/libtorch/torch_install.h"
#include "supervisor/process/foreground.h"

namespace memprobe {
namespace {

constexpr double kPollSeconds = 0.02;
/// For a hung program to say where it is.
constexpr double kHangAnswerSeconds = 10;
/// How long processes may outlive the command: any, in case one is about to load LibTorch, and watched ones. A
/// DataLoader worker takes five seconds to notice that its parent has gone.
constexpr double kLingerSeconds = 2;
constexpr double kWatchedLingerSeconds = 10;

template <std::size_t kBytes>
void store_text(FixedText<kBytes>& text, const std::string& value) {
  value.copy(text.data(), kBytes - 1);
}

/// The file that all processes of the program map, and the variables that lead them to it.
class SharedState {
 public:
  explicit SharedState(const ProgramOptions& options) : folder_(temporary_path() / "memprobe-run-") {
    const UniqueFd file(open(path().c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
    if (!file || !write_all(file.get(), std::string(sizeof(ProgramState), 0)))
      throw CannotCheck(with_errno("cannot write " + quote(path()), errno));
    pages_ = Mapping(mmap(nullptr, sizeof(ProgramState), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0),
                     sizeof(ProgramState));
    if (pages_.bytes().empty()) throw CannotCheck(with_errno("cannot map " + quote(path()), errno));
    state_ = new (pages_.bytes().data()) ProgramState{.options = options};
    store_text(state_->socket_name, fmt::format("memprobe-run-{}-{:x}", getpid(), std::random_device()()));
    store_text(state_->preload, preloadable(helper_path("libmemprobe-guard-run.so")));
    store_text(state_->python_folder, shared_path("python"));
    if (options.records) store_text(state_->record_file, record_path());
  }

  const ProgramState* operator->() const { return state_; }
  [[nodiscard]] std::string record_path() const { return folder_.path() / "calls"; }

  [[nodiscard]] std::map<std::string, std::string> environment() const {
    const std::string users = environment_variable("LD_PRELOAD");
    return {{kProgramVariable, path()}, {"LD_PRELOAD", state_->preload.data() + (users.empty() ? "" : ":" + users)}};
  }

 private:
  [[nodiscard]] std::string path() const { return folder_.path() / "state"; }

  /// LD_PRELOAD has no way to quote a blank or a colon.
  [[nodiscard]] std::string preloadable(const fs::path& library) const {
    const auto is_plain = [](const fs::path& path) { return path.string().find_first_of(" :") == std::string::npos; };
    std::error_code error;
    if (!fs::exists(library, error)) throw CannotCheck(quote(library.string()) + " is missing; install memprobe again");
    if (is_plain(library)) return library;
    const fs::path link = folder_.path() / library.filename();
    fs::create_symlink(library, link, error);
    if (error || !is_plain(link))
      throw CannotCheck(
          "the paths of memprobe and of TMPDIR both have a blank or a colon in them, which LD_PRELOAD cannot hold");
    return link;
  }

  TemporaryFolder folder_;
  Mapping pages_;
  ProgramState* state_ = nullptr;
};

std::string torch_version_of(const fs::path& libc10) {
  std::error_code error;
  const fs::path folder = fs::canonical(libc10.parent_path(), error);
  try {
    return error ? "" : find_torch_at(folder.parent_path()).version;
  } catch (const CannotCheck&) {
    return "";  // a program may carry its libraries in a layout of its own
  }
}

class ProgramTask final : public Task {
 public:
  ProgramTask(const ProgramRequest& request, Symbolizer& symbolizer)
      : state_(request.options),
        faults_(symbolizer),
        memory_(request.tolerance_bytes, symbolizer),
        listener_(state_->socket_name.data(), [this](std::string_view message, pid_t pid) { take(message, pid); }) {
    const Command command{.arguments = request.command,
                          .environment = state_.environment(),
                          .output_to_stderr = request.stdout_to_stderr};
    report_.pid = request.own_script ? script_.emplace(command).pid() : foreground_.emplace(command).pid();
    if (request.timeout_seconds) deadline_ = seconds_from_now(*request.timeout_seconds);
  }

  [[nodiscard]] Wakeup wakeup() const override {
    Wakeup wakeup = listener_.wakeup();
    wakeup.add({{foreground_ ? foreground_->signal_fd() : script_->output_fd()},
                seconds_from_now(script_ || ended_at_ ? kPollSeconds : 1)});
    wakeup.deadline = std::min(wakeup.deadline, deadline_);
    return wakeup;
  }

  std::optional<std::vector<Observation>> advance() override {
    listener_.advance();
    if (script_) script_->read_output();
    const std::optional<int> status = foreground_ ? foreground_->exit_status() : script_->exit_status();
    if (!status) {
      watch_the_time();
      return std::nullopt;
    }
    deadline_ = Clock::time_point::max();
    if (!ended_at_) ended_at_ = Clock::now();
    return foreground_ && waits_for_others() ? std::nullopt : std::optional(std::vector{observation(*status)});
  }

 private:
  void take(std::string_view message, pid_t pid) {
    ProgramMessage type{};
    if (std::string_view start = message; read_record(start, type) && type == ProgramMessage::span)
      return memory_.take(message, pid);
    const auto fault = std::make_unique<ProgramFaultRecord>();
    if (read_record(message, *fault)) faults_.take(*fault, pid);
  }

  [[nodiscard]] std::vector<pid_t> processes() const {
    std::vector<pid_t> all = descendants_of(foreground_ ? getpid() : report_.pid);
    if (script_) all.push_back(report_.pid);
    return all;
  }

  /// The oldest first.
  [[nodiscard]] std::vector<pid_t> watched_among(const std::vector<pid_t>& alive) const {
    std::vector<pid_t> watched;
    std::copy_if(state_->watched_pids.begin(), state_->watched_pids.end(), std::back_inserter(watched),
                 [&](pid_t pid) { return std::find(alive.begin(), alive.end(), pid) != alive.end(); });
    return watched;
  }

  void watch_the_time() {
    const auto& faults = faults_.faults();
    const bool answered = std::any_of(faults.begin(), faults.end(), [](const ProgramFault& one) {
      return one.fault.record.kind == FaultKind::stuck;
    });
    if (Clock::now() < deadline_ && !answered) return;
    const std::vector<pid_t> alive = processes();
    const std::vector<pid_t> watched = watched_among(alive);
    deadline_ = seconds_from_now(kHangAnswerSeconds);
    if (!std::exchange(report_.timed_out, true) && !watched.empty() && !state_->options.leaks) {
      sigqueue(watched[0], SIGSEGV, {.sival_int = static_cast<int>(ProcessRequest::report_hang)});
      return;
    }
    for (const pid_t pid : alive) kill(pid, SIGKILL);
  }

  bool waits_for_others() {
    if (siginfo_t any{}; waitid(P_ALL, 0, &any, WEXITED | WNOHANG | WNOWAIT) != 0) {
      report_.running_processes = 0;
      return false;
    }
    const std::vector<pid_t> alive = processes();
    for (const pid_t pid : report_.timed_out ? alive : std::vector<pid_t>()) kill(pid, SIGKILL);
    report_.running_processes = watched_among(alive).size();
    const bool patient = report_.running_processes != 0 && foreground_->signal_from_outside() == 0;
    return seconds_since(*ended_at_) < (patient ? kWatchedLingerSeconds : kLingerSeconds);
  }

  Observation observation(int wait_status) {
    listener_.advance();
    report_.wait_status = wait_status;
    report_.memory = memory_.finish();
    report_.unheard_processes = state_->unheard_processes;
    report_.signal_from_outside = foreground_ ? foreground_->signal_from_outside() : 0;
    report_.faults = faults_.faults();
    report_.watched_processes = state_->watched_processes;
    report_.unset_processes = state_->unset_processes;
    report_.guarded_tensors = state_->guarded_tensors;
    report_.guarded_blocks = state_->guarded_blocks;
    report_.canary_only_tensors = state_->canary_only_tensors;
    report_.canary_only_blocks = state_->canary_only_blocks;
    report_.undelivered_faults = state_->undelivered_faults;
    report_.lost_calls = state_->lost_calls;
    report_.recording = read_file(state_.record_path()).value_or("");
    report_.proof_failure = text_in(state_->proof_failure);
    report_.torch_version = torch_version_of(text_in(state_->torch_library));
    return {.process = {.output_tail = script_ ? script_->take_output() : ""}, .program = std::move(report_)};
  }

  SharedState state_;
  FaultLog faults_;
  MemoryLog memory_;
  ProgramListener listener_;
  // It has one of these two.
  std::optional<ForegroundProcess> foreground_;
  std::optional<Process> script_;
  ProgramReport report_;
  Clock::time_point deadline_ = Clock::time_point::max();
  std::optional<Clock::time_point> ended_at_;
};

}  // namespace

std::unique_ptr<Task> start_program(const ProgramRequest& request, Symbolizer& symbolizer) {
  return std::make_unique<ProgramTask>(request, symbolizer);
}

}  // namespace memprobe

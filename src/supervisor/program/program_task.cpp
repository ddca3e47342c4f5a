#include "supervisor/program/program_task.h"

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "common/base/errors.h"
#include "common/base/numbers.h"
#include "supervisor/process/foreground.h"
#include "supervisor/process/machine.h"
#include "supervisor/program/fault_log.h"
#include "supervisor/program/job_meter.h"
#include "supervisor/program/job_processes.h"
#include "supervisor/program/memory_log.h"
#include "supervisor/program/peak_log.h"
#include "supervisor/program/program_listener.h"
#include "supervisor/program/shared_state.h"
#include "supervisor/program/test_log.h"
#include "supervisor/program/walk_message.h"

namespace memprobe {
namespace {

constexpr double kPollSeconds = 0.02;
/// For a hung program to say where it is.
constexpr double kHangAnswerSeconds = 10;
/// For an access of an unknown kind to prove a write.
constexpr double kRetrySeconds = 0.2;
/// A kill may take memprobe too, so a rising peak is written down often.
constexpr double kNewsGapPerCost = 10;
/// The job waits meanwhile, as does whoever asked.
constexpr double kSecondsForJudging = 3;
/// How long processes may outlive the command: any, in case one is about to load LibTorch, and watched ones. A
/// DataLoader worker takes five seconds to notice that its parent has gone.
constexpr double kLingerSeconds = 2;
constexpr double kWatchedLingerSeconds = 10;

std::string bytes_or_refusal(const std::string& size) {
  try {
    return std::to_string(parse_size(size));
  } catch (const UsageError& error) {
    return error.what();
  }
}

class ProgramTask final : public Task {
 public:
  ProgramTask(const ProgramRequest& request, Symbolizer& symbolizer, News news)
      : state_(request.options, "libmemprobe-guard-run.so"),
        faults_(symbolizer),
        memory_(request.options.tolerance_bytes, symbolizer),
        tests_(symbolizer),
        news_(std::move(news)),
        listener_(
            state_.settings().socket_name.data(), state_.state_file(),
            [this](ProgramMessage type, std::string_view message, pid_t pid) { take(type, message, pid); },
            [this](ProgramMessage type, std::string_view message, pid_t pid) {
              return type == ProgramMessage::test ? answer_plugin(message, pid) + '\0' : answer(message);
            }),
        every_seconds_(request.every_seconds) {
    peaks_.reserve(kSpaces);
    for (Space space = 0; space < kSpaces; ++space) peaks_.emplace_back(symbolizer, space);
    const std::string users = environment_variable("LD_PRELOAD");
    Command command{
        .arguments = request.command,
        .environment = {{kProgramVariable, state_.path()},
                        {"LD_PRELOAD", state_.settings().preload.data() + (users.empty() ? "" : ":" + users)}},
        .output_to_stderr = request.stdout_to_stderr,
        .has_stdin = request.has_stdin};
    if (!request.visible_gpu.empty()) command.environment["CUDA_VISIBLE_DEVICES"] = request.visible_gpu;
    report_.pid = request.own_script ? script_.emplace(command).pid() : foreground_.emplace(command).pid();
    if (every_seconds_) news_due_ = seconds_from_now(*every_seconds_);
    if (request.timeout_seconds) deadline_ = seconds_from_now(*request.timeout_seconds);
  }

  [[nodiscard]] Wakeup wakeup() const override {
    Wakeup wakeup = listener_.wakeup();
    wakeup.add({{foreground_ ? foreground_->signal_fd() : script_->output_fd()},
                seconds_from_now(script_ || ended_at_ ? kPollSeconds : 1)});
    wakeup.deadline = std::min({wakeup.deadline, deadline_, foreground_ ? census_.due() : deadline_, news_due_});
    if (meters_job()) wakeup.deadline = std::min(wakeup.deadline, meter_.due());
    return wakeup;
  }

  std::optional<std::vector<Observation>> advance() override {
    listener_.advance();
    if (Clock::now() >= news_due_) tell_news();
    if (foreground_) census_.take_if_due();  // beside a script, the other descendants are workers
    if (meters_job() && Clock::now() >= meter_.due())
      meter_.measure(census_.members(), memory_.inherited_bytes(), state_->peak_live[kHostSpace].load().pid());
    if (state_.settings().options.peak && Clock::now() >= next_look_for_kills_) {
      peaks_[kHostSpace].watch_for_kills();
      next_look_for_kills_ = seconds_from_now(1);
    }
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
  [[nodiscard]] bool meters_job() const { return foreground_ && state_.settings().options.counts(); }

  /// A process waits for this, so its finding is out before anything else can happen to it.
  void take(ProgramMessage type, std::string_view message, pid_t pid) {
    if (type == ProgramMessage::span) return memory_.take(message, pid);
    if (type == ProgramMessage::walk) {
      const Walk walk = read_walk(message).value_or(Walk());
      if (state_.settings().options.counts_tests) return tests_.take(walk, pid);
      return walk.is_for_peak ? peaks_[walk.space % kSpaces].take(walk, pid) : memory_.take(walk, pid);
    }
    if (type == ProgramMessage::peak) {
      PeakRecord record;
      if (std::string_view start = message; read_record(start, record))
        peaks_[record.space % kSpaces].take(message, pid);
      news_due_ = std::min(news_due_, next_peak_news_);
      return;
    }
    const auto fault = std::make_unique<ProgramFaultRecord>();
    if (!read_record(message, *fault) || !faults_.take(*fault, message, pid) || fault->record.kind == FaultKind::stuck)
      return;
    if (fault->record.kind != FaultKind::guard_page || fault->record.access != Access::unknown) return tell_news();
    news_due_ = std::min(news_due_, seconds_from_now(kRetrySeconds));
  }

  [[nodiscard]] PresentMemory present_memory() const {
    PresentMemory present{.limit_bytes = memory_limit_bytes(process_file(report_.pid, "cgroup"))};
    for (const ProcessBytes one : state_->live_now) {
      if (one.bytes() > present.live.bytes() && kinship_of(one.pid()) == Kinship::descendant) present.live = one;
    }
    present.resident_bytes = keyed_number(process_file(present.live.pid(), "status"), "VmRSS").value_or(0);
    return present;
  }

  [[nodiscard]] std::vector<ProgramFault> settled_faults() const {
    std::vector<ProgramFault> faults = faults_.faults();
    std::erase_if(faults, [](const ProgramFault& one) {
      return one.provisional_in || one.fault.record.kind == FaultKind::stuck;
    });
    return faults;
  }

  void add_peaks_to(ProgramReport& report) {
    peaks_[kHostSpace].add_to(report);
    for (Space space = 1; space < kSpaces; ++space) peaks_[space].add_device_to(report, state_->peak_live[space]);
  }

  void tell_so_far(Inquiry* inquiry) {
    ProgramReport so_far{.partial = true,
                         .asks_verdict = inquiry != nullptr || every_seconds_,
                         .inquiry = inquiry,
                         .pid = report_.pid,
                         .faults = settled_faults()};
    tests_.add_to(so_far);
    state_.add_to(so_far);
    so_far.job = meter_.most();
    add_peaks_to(so_far);
    if (so_far.asks_verdict) {
      memory_.add_to(so_far, seconds_from_now(kSecondsForJudging));
      so_far.unwatched = census_.unwatched();
      if (meters_job()) so_far.present = present_memory();
    }
    news_({.program = std::move(so_far)});
  }

  void tell_news() {
    const Clock::time_point began = Clock::now();
    tell_so_far(nullptr);
    next_peak_news_ = seconds_from_now(std::max(kPollSeconds, kNewsGapPerCost * seconds_since(began)));
    news_due_ = every_seconds_
                    ? seconds_from_now(std::max(*every_seconds_ - seconds_since(began), seconds_since(began)))
                    : Clock::time_point::max();
  }

  std::string answer(std::string_view message) {
    InquiryRecord asked;
    if (!foreground_ || !read_record(message, asked)) return "";
    Inquiry inquiry{asked.format};
    tell_so_far(&inquiry);
    return inquiry.answer;
  }

  std::string answer_plugin(std::string_view message, pid_t pid) {
    TestRecord asked;
    if (!read_record(message, asked)) return "";
    if (asked.question == TestQuestion::summary) return join(tests_.summary(), "\n");
    if (asked.question == TestQuestion::size) return bytes_or_refusal(text_in(asked.text));
    Inquiry inquiry;
    ProgramReport of_test{.partial = true, .inquiry = &inquiry, .pid = report_.pid};
    if (asked.question == TestQuestion::faults) {
      of_test.faults = settled_faults();
      std::erase_if(of_test.faults,
                    [&](const ProgramFault& one) { return one.place.tests != Words{text_in(asked.text)}; });
    } else if (std::optional<TestMemory> test = tests_.take(asked, message, pid)) {
      of_test.tests.push_back(std::move(*test));
    }
    if (!of_test.faults.empty() || !of_test.tests.empty()) news_({.program = std::move(of_test)});
    return inquiry.answer;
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
    if (!std::exchange(report_.timed_out, true) && !watched.empty() && !state_.settings().options.counts()) {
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
    memory_.add_to(report_);
    report_.job = meter_.most();
    report_.signal_from_outside = foreground_ ? foreground_->signal_from_outside() : 0;
    report_.faults = faults_.faults();
    report_.unwatched = census_.unwatched();
    state_.add_to(report_);
    add_peaks_to(report_);
    tests_.add_to(report_);
    return {.process = {.output_tail = script_ ? script_->take_output() : ""}, .program = std::move(report_)};
  }

  SharedState state_;
  FaultLog faults_;
  MemoryLog memory_;
  std::vector<PeakLog> peaks_;  ///< by space
  TestLog tests_;
  Census census_;
  JobMeter meter_;
  News news_;
  Clock::time_point news_due_ = Clock::time_point::max();
  Clock::time_point next_peak_news_;
  Clock::time_point next_look_for_kills_;
  ProgramListener listener_;
  std::optional<double> every_seconds_;
  // It has one of these two.
  std::optional<ForegroundProcess> foreground_;
  std::optional<Process> script_;
  ProgramReport report_;
  Clock::time_point deadline_ = Clock::time_point::max();
  std::optional<Clock::time_point> ended_at_;
};

}  // namespace

std::unique_ptr<Task> start_program(const ProgramRequest& request, Symbolizer& symbolizer, News news) {
  return std::make_unique<ProgramTask>(request, symbolizer, std::move(news));
}

}  // namespace memprobe

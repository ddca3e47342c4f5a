#include "supervisor/program/program_task.h"

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "common/base/errors.h"
#include "common/base/numbers.h"
#include "supervisor/process/foreground.h"
#include "supervisor/process/machine.h"
#include "supervisor/program/counts/counts_log.h"
#include "supervisor/program/fault_log.h"
#include "supervisor/program/job_meter.h"
#include "supervisor/program/job_processes.h"
#include "supervisor/program/program_listener.h"
#include "supervisor/program/shared_state.h"
#include "supervisor/program/simulation/simulated_job.h"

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
/// Only the asker waits for these.
constexpr double kSecondsForLooks = 90;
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
        sources_(request.own_packages),
        faults_(symbolizer, sources_),
        counts_(state_.settings().options, symbolizer, sources_,
                [this](const TestPart& asked, CountedProcess& process) { return answer_plugin(asked, process); }),
        news_(std::move(news)),
        listener_(state_.settings().socket_name.data(), state_.state_file(),
                  [this](ProgramMessage type, std::string_view message, pid_t pid, Reply reply) {
                    take(type, message, pid, std::move(reply));
                  }),
        every_seconds_(request.every_seconds),
        saves_news_(request.saves_news) {
    const std::string users = environment_variable("LD_PRELOAD");
    Command command{
        .arguments = request.command,
        .environment = {{kProgramVariable, state_.path()},
                        {"LD_PRELOAD", state_.settings().preload.data() + (users.empty() ? "" : ":" + users)}},
        .output_to_stderr = request.stdout_to_stderr,
        .has_stdin = request.has_stdin};
    if (!request.visible_gpu.empty()) command.environment["CUDA_VISIBLE_DEVICES"] = request.visible_gpu;
    if (request.fit) simulated_.emplace(request, state_, command);
    report_.pid =
        request.own_script ? script_.emplace(command).pid() : foreground_.emplace(command, state_.folder()).pid();
    if (every_seconds_) news_due_ = seconds_from_now(*every_seconds_);
    if (request.timeout_seconds) deadline_ = seconds_from_now(*request.timeout_seconds);
  }

  [[nodiscard]] Wakeup wakeup() const override {
    Wakeup wakeup = listener_.wakeup();
    wakeup.add(counts_.search.readers().wakeup());
    wakeup.add({{foreground_ ? foreground_->signal_fd() : script_->output_fd()},
                seconds_from_now(script_ || ended_at_ || simulated_ ? kPollSeconds : 1)});
    wakeup.deadline = std::min({wakeup.deadline, deadline_, foreground_ ? census_.due() : deadline_, news_due_});
    if (meters_job()) wakeup.deadline = std::min(wakeup.deadline, meter_.due());
    return wakeup;
  }

  std::optional<std::vector<Observation>> advance() override {
    state_.beat();
    listener_.advance();
    counts_.search.readers().advance();
    answer_askers();
    if (Clock::now() >= news_due_) tell_news(every_seconds_ ? take_all_sent() : 0);
    if (foreground_) census_.take_if_due();  // beside a script, the other descendants are workers
    if (meters_job() && Clock::now() >= meter_.due()) measure_job();
    if (state_.settings().options.peak && Clock::now() >= next_look_for_kills_) {
      counts_.peaks[kHostSpace].watch_for_kills();
      next_look_for_kills_ = seconds_from_now(1);
    }
    if (script_) script_->read_output();
    if (simulated_ && simulated_->advance()) {
      for (const pid_t pid : processes()) kill(pid, SIGKILL);
    }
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

  [[nodiscard]] std::uint32_t birthplace_of(pid_t pid) const {
    const Birth birth = state_->births[Birth::place_of(pid)];
    return birth.child() == pid ? counts_.python_stack_at(birth.parent(), birth.site()) : 0;
  }

  [[nodiscard]] std::optional<std::uint32_t> birthplace_of_segment(ino_t inode) const {
    const int number = Birth::number_of_inode(inode);
    const Birth birth = state_->segments[Birth::place_of(number)];
    return birth.child() == number ? std::optional(counts_.python_stack_at(birth.parent(), birth.site()))
                                   : std::nullopt;
  }

  void watch_job() {
    if (foreground_ && state_.settings().options.leaks) watch_.read_if_due([this] { return census_.members(); });
  }

  void measure_job() {
    const ProcessBytes spike = state_.take_spike();
    watch_job();
    meter_.measure(census_.members(), counts_.growth.inherited_bytes(), state_->peak_live[kHostSpace].load().pid(),
                   watch_);
    meter_.note_spike(spike);
  }

  void take(ProgramMessage type, std::string_view message, pid_t pid, Reply reply) {
    if (InquiryRecord asked; type == ProgramMessage::inquiry && foreground_ && read_record(message, asked)) {
      askers_.push_back({asked.format, std::move(reply)});
    } else if (type == ProgramMessage::counts) {
      if (counts_.take(message, pid, std::move(reply)) && saves_news_) news_due_ = std::min(news_due_, next_peak_news_);
      watch_job();
    } else if (type == ProgramMessage::fault) {
      take_fault(message, pid);
      reply.send(std::string(1, '\0'));
    }
  }

  /// Takes in all that has been sent so far, and returns how many batches of counts did not arrive.
  std::uint64_t take_all_sent() {
    const std::uint64_t sent = state_->sent_batches;
    while (listener_.advance() && counts_.batches() < sent) state_.beat();
    return sent - std::min(sent, counts_.batches());
  }

  /// A process waits for this, so its finding is out before anything else can happen to it.
  void take_fault(std::string_view message, pid_t pid) {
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
    counts_.peaks[kHostSpace].add_to(report);
    for (Space space = 1; space < kSpaces; ++space)
      counts_.peaks[space].add_device_to(report, state_->peak_live[space]);
  }

  void tell_so_far(Inquiry* inquiry, std::uint64_t lost_batches) {
    ProgramReport so_far{.partial = true,
                         .asks_verdict = inquiry != nullptr || every_seconds_,
                         .inquiry = inquiry,
                         .pid = report_.pid,
                         .faults = settled_faults(),
                         .lost_batches = lost_batches};
    counts_.tests.add_to(so_far);
    counts_.search.add_to(so_far);
    state_.add_to(so_far);
    so_far.job = meter_.most();
    add_peaks_to(so_far);
    if (so_far.asks_verdict) {
      for (const ProcessBytes now : state_->live_now) counts_.growth.note_live_bytes(now);
      counts_.growth.add_to(so_far, watch_.history(), seconds_from_now(kSecondsForJudging));
      so_far.unwatched = census_.unwatched();
      if (meters_job()) so_far.present = present_memory();
    }
    news_({.program = std::move(so_far)});
  }

  void tell_news(std::uint64_t lost_batches = 0) {
    const Clock::time_point began = Clock::now();
    tell_so_far(nullptr, lost_batches);
    next_peak_news_ = seconds_from_now(std::max(kPollSeconds, kNewsGapPerCost * seconds_since(began)));
    news_due_ = every_seconds_
                    ? seconds_from_now(std::max(*every_seconds_ - seconds_since(began), seconds_since(began)))
                    : Clock::time_point::max();
  }

  /// Each asker gets the holders of a look that began after it had asked.
  void answer_askers() {
    for (Asker& asker : askers_) {
      if (asker.deadline) continue;
      asker.deadline = seconds_from_now(kSecondsForLooks);
      take_all_sent();
      counts_.look_now();
    }
    while (!askers_.empty() && askers_.front().deadline &&
           (!counts_.search.is_looking_now() || Clock::now() > askers_.front().deadline)) {
      Inquiry inquiry{askers_.front().format};
      tell_so_far(&inquiry, take_all_sent());
      askers_.front().reply.send(inquiry.answer);
      askers_.pop_front();
    }
  }

  std::string answer_plugin(const TestPart& part, CountedProcess& process) {
    const TestRecord& asked = part.record;
    if (asked.question == TestQuestion::summary) return join(counts_.tests.summary(), "\n");
    if (asked.question == TestQuestion::size) return bytes_or_refusal(text_in(asked.text));
    Inquiry inquiry;
    ProgramReport of_test{.partial = true, .inquiry = &inquiry, .pid = report_.pid};
    if (asked.question == TestQuestion::faults) {
      of_test.faults = settled_faults();
      std::erase_if(of_test.faults,
                    [&](const ProgramFault& one) { return one.place.tests != Words{text_in(asked.text)}; });
    } else if (std::optional<TestMemory> test = counts_.tests.take(part, process)) {
      of_test.tests.push_back(std::move(*test));
    }
    if (!of_test.faults.empty() || !of_test.tests.empty()) news_({.program = std::move(of_test)});
    return inquiry.answer;
  }

  [[nodiscard]] std::vector<pid_t> processes() const {
    std::vector<pid_t> all = descendants_of(foreground_ ? root_of_job() : report_.pid);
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
    std::vector<pid_t> alive = processes();
    if (alive.empty()) alive = processes();  // one may have forked and ended as the list was made
    for (const pid_t pid : report_.timed_out ? alive : std::vector<pid_t>()) kill(pid, SIGKILL);
    report_.running_processes = watched_among(alive).size();
    const bool patient = report_.running_processes != 0 && foreground_->signal_from_outside() == 0;
    return !alive.empty() && seconds_since(*ended_at_) < (patient ? kWatchedLingerSeconds : kLingerSeconds);
  }

  Observation observation(int wait_status) {
    report_.lost_batches = take_all_sent();
    for (Readers& readers = counts_.search.readers(); !readers.is_idle(); readers.advance()) wait_for(readers.wakeup());
    counts_.search.add_to(report_);
    report_.wait_status = wait_status;
    if (const auto stopped = foreground_ ? foreground_->told_to_stop_at() : std::nullopt)
      counts_.growth.stop_at(*stopped);
    counts_.growth.add_to(report_, watch_.history());
    meter_.note_spike(state_->peak_anonymous);
    report_.job = meter_.most();
    report_.signal_from_outside = foreground_ ? foreground_->signal_from_outside() : 0;
    report_.faults = faults_.faults();
    report_.unwatched = census_.unwatched();
    state_.add_to(report_);
    add_peaks_to(report_);
    counts_.tests.add_to(report_);
    Observation seen{.process = {.output_tail = script_ ? script_->take_output() : ""}, .program = std::move(report_)};
    if (simulated_) simulated_->add_to(seen);
    return seen;
  }

  /// A `memprobe report` that waits.
  struct Asker {
    std::uint32_t format;
    Reply reply;
    std::optional<Clock::time_point> deadline;  ///< once its looks have begun
  };

  SharedState state_;
  std::optional<SimulatedJob> simulated_;
  JobSources sources_;
  FaultLog faults_;
  CountsLog counts_;
  std::list<Asker> askers_;
  Census census_;
  JobMeter meter_{[this](ino_t inode) { return birthplace_of_segment(inode); }};
  JobWatch watch_{[this](pid_t pid) { return birthplace_of(pid); }};
  News news_;
  Clock::time_point news_due_ = Clock::time_point::max();
  Clock::time_point next_peak_news_;
  Clock::time_point next_look_for_kills_;
  ProgramListener listener_;
  std::optional<double> every_seconds_;
  bool saves_news_;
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

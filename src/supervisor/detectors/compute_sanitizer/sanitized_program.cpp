#include "supervisor/detectors/compute_sanitizer/sanitized_program.h"

#include <fmt/format.h>
#include <unistd.h>

#include <csignal>

#include "common/base/errors.h"
#include "supervisor/detectors/compute_sanitizer/sanitizer_command.h"
#include "supervisor/detectors/compute_sanitizer/sanitizer_log.h"
#include "supervisor/process/foreground.h"
#include "supervisor/program/operator_names.h"
#include "supervisor/program/program_stacks.h"
#include "supervisor/program/shared_state.h"
#include "supervisor/verdict/diagnose.h"

namespace memprobe {
namespace {

constexpr double kLauncherPollSeconds = 0.1;
/// For the processes that outlive the command, and then for the tool to finish its log.
constexpr double kStragglerSeconds = 10;
constexpr double kSummarySeconds = 60;

/// Those of the environment that holds the command, and of the one that `python3` comes from.
std::vector<fs::path> package_folders_for(const std::string& program) {
  std::vector<fs::path> folders;
  for (const fs::path path : {program, find_program("python3").value_or(program)}) {
    std::error_code ignored;
    for (const fs::path& python : fs::directory_iterator(path.parent_path() / "../lib", ignored)) {
      if (python.filename().string().starts_with("python3")) folders.push_back(python / "site-packages");
    }
  }
  return folders;
}

class SanitizedProgram final : public Task {
 public:
  SanitizedProgram(const ProgramRequest& request, News news)
      : state_(request.options, "libmemprobe-device-run.so"),
        tool_(command_for(request), state_.folder()),
        news_(std::move(news)) {
    if (request.timeout_seconds) deadline_ = seconds_from_now(*request.timeout_seconds);
  }

  [[nodiscard]] Wakeup wakeup() const override { return {{tool_.signal_fd()}, seconds_from_now(kLauncherPollSeconds)}; }

  std::optional<std::vector<Observation>> advance() override {
    const bool command_ended = state_->command_status >= 0;
    tool_.pass_signals_to(command_ended ? 0 : state_->command_pid.load());
    if (command_ended && !std::exchange(noticed_end_, true) && !ending_)
      deadline_ = seconds_from_now(kStragglerSeconds);
    const std::optional<int> tool_status = tool_.exit_status();
    if (!tool_status && Clock::now() > deadline_) end_processes();
    if (!tool_status) {
      look_for_news();
      return std::nullopt;
    }
    for (const pid_t pid : descendants_of(root_of_job())) kill(pid, SIGKILL);  // they cannot go on without the tool
    return std::vector{observation(*tool_status)};
  }

 private:
  [[nodiscard]] fs::path log_path() const { return state_.folder() / "log"; }

  [[nodiscard]] Command command_for(const ProgramRequest& request) {
    const std::string& name = request.command[0];
    const auto program = find_program(name);
    if (!program)
      throw CannotCheck("cannot start " + quote(name) + ": there is no such program" +
                        (name.ends_with(".py") ? "; put python before a script's name" : ""));
    Command command{.arguments = sanitizer_command(find_sanitizer(package_folders_for(*program)), request.options.tool,
                                                   SanitizerUse::program, replaced(log_path().string(), "%", "%%")),
                    .environment = environment_without_caching(),
                    .output_to_stderr = request.stdout_to_stderr};
    flaws_ = flaws_of_sanitizer(command.arguments[0], request.options.tool);
    command.arguments.push_back(helper_path("memprobe-launcher"));
    command.arguments.insert(command.arguments.end(), request.command.begin(), request.command.end());
    command.environment[kProgramVariable] = state_.path();
    if (!request.visible_gpu.empty()) command.environment["CUDA_VISIBLE_DEVICES"] = request.visible_gpu;
    return command;
  }

  /// The tool waits for every process, and writes its summary only then. It is ended itself if even that takes too
  /// long.
  void end_processes() {
    const pid_t launcher = state_->launcher_pid;
    const bool spares_tool = !std::exchange(ending_, true) && launcher != 0;
    const std::vector<pid_t> alive = descendants_of(spares_tool ? launcher : root_of_job());
    report_.timed_out = report_.timed_out || !noticed_end_;
    if (spares_tool && !report_.timed_out) report_.running_processes = alive.size();
    for (const pid_t pid : alive) kill(pid, SIGKILL);
    deadline_ = seconds_from_now(kSummarySeconds);
  }

  /// Why a log without findings is no pass.
  [[nodiscard]] std::string what_log_lacks(const SanitizerLog& log, const std::string& text, int tool_status) const {
    const std::string wrote = "; " + describe_sanitizer_text(text);
    if (state_->command_pid == 0)
      return "it " + describe_wait_status(tool_status) + " without starting the program" + wrote;
    if (log.refused_device) return "it cannot check this device" + wrote;
    if (!report_.proof_failure.empty()) return report_.proof_failure;
    if (!log.unexplained.empty())
      return "its output was not understood, or says that a launch went unchecked; " +
             describe_sanitizer_text(log.unexplained);
    if (log.left_out_reports && (!log.saw_assert || report_.wait_status == 0))
      return fmt::format("it stopped printing after {} reports, so there may be further faults", kMostSanitizerReports);
    for (std::uint64_t serial = 0; serial < report_.watched_processes; ++serial) {
      if (!log.proofs.contains(proof_kernel_name(state_.settings().options.tool, serial).data()))
        return fmt::format("it reported the fault that was planted to prove it in {} of {}", log.proofs.size(),
                           counted(report_.watched_processes, "process", "processes")) +
               (log.proofs.empty() && log.findings.empty() ? wrote : "");
    }
    if (state_->command_status < 0) return "it " + describe_wait_status(tool_status) + " before the program ended";
    return log.has_summary || report_.watched_processes == 0 ? "" : "it ended without its summary";
  }

  [[nodiscard]] Finding in_program(Finding finding) {
    const fs::path c10 = text_in(state_->torch_library);
    cut_at_interpreter(finding.stack);
    finding.operator_name = operators_.running_in(finding.stack, c10.parent_path() / "libtorch_cpu.so");
    if (finding.buffer) finding.buffer->name = "tensor";
    finding.message = replaced(finding.message, "a temporary tensor", "a tensor");
    finding.program = {JobSources().with_source(finding.program.value_or(ProgramPlace{}).python_stack, ".")};
    return finding;
  }

  [[nodiscard]] std::vector<Finding> findings_in(const SanitizerLog& log) {
    std::vector<Finding> findings = log.findings;
    for (Finding& finding : findings) finding = in_program(std::move(finding));
    return findings;
  }

  /// The log is read once it has stopped growing, so that its last record is whole.
  void look_for_news() {
    std::error_code error;
    const std::uintmax_t bytes = fs::file_size(log_path(), error);
    if (error || std::exchange(log_bytes_, bytes) != bytes || std::exchange(read_log_bytes_, bytes) == bytes) return;
    const SanitizerLog log = parse_sanitizer_log(read_file(log_path(), kMaxSanitizerLogBytes).value_or(""), {});
    if (log.findings.empty()) return;
    ProgramReport so_far{.partial = true};
    state_.add_to(so_far);
    news_({.detector = {.device_findings = findings_in(log)}, .program = std::move(so_far)});
  }

  Observation observation(int tool_status) {
    state_.add_to(report_);
    keep_sanitizer_log(log_path());
    const std::string text = read_file(log_path(), kMaxSanitizerLogBytes).value_or("");
    SanitizerLog log = parse_sanitizer_log(text, {});
    log.saw_assert = log.saw_assert || state_->device_asserts != 0;
    report_.pid = state_->command_pid;
    report_.wait_status = state_->command_status >= 0 ? state_->command_status.load() : tool_status;
    report_.signal_from_outside = tool_.signal_from_outside();
    report_.proof_failure = what_log_lacks(log, text, tool_status);
    return {.detector = {.device_findings = findings_in(log), .saw_device_assert = log.saw_assert, .flaws = flaws_},
            .program = std::move(report_)};
  }

  SharedState state_;
  std::string flaws_;
  ForegroundProcess tool_;
  News news_;
  OperatorNames operators_;
  std::uintmax_t log_bytes_ = 0;
  std::uintmax_t read_log_bytes_ = 0;
  ProgramReport report_;
  Clock::time_point deadline_ = Clock::time_point::max();
  bool noticed_end_ = false;  ///< of the command
  bool ending_ = false;       ///< its processes have been killed
};

}  // namespace

std::unique_ptr<Task> start_sanitized_program(const ProgramRequest& request, News news) {
  return std::make_unique<SanitizedProgram>(request, std::move(news));
}

}  // namespace memprobe

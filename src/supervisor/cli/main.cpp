#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <optional>

#include "common/base/errors.h"
#include "supervisor/cli/check.h"
#include "supervisor/cli/command_line.h"
#include "supervisor/cli/manuals.h"
#include "supervisor/cli/output_file.h"
#include "supervisor/cli/progress_line.h"
#include "supervisor/engine/session.h"
#include "supervisor/libtorch/library_cache.h"
#include "supervisor/process/foreground.h"
#include "supervisor/process/interrupt.h"
#include "supervisor/process/machine.h"
#include "supervisor/report/comparison_formats.h"
#include "supervisor/report/html.h"
#include "supervisor/report/json.h"
#include "supervisor/report/junit.h"
#include "supervisor/report/prometheus.h"
#include "supervisor/report/repro_script.h"
#include "supervisor/report/tally.h"
#include "supervisor/report/text.h"

namespace memprobe {
namespace {

constexpr int kExitUsage = 2;
constexpr int kExitNotChecked = 3;

void tell(const std::string& message) {
  std::string text = "memprobe: ";
  for (std::size_t start = 0; start < message.size();) {
    const std::size_t end = std::min(message.find('\n', start), message.size());
    text += printable(message.substr(start, end - start)) + "\n";
    start = end + 1;
  }
  write_all(STDERR_FILENO, text);
}

int prepare(const Settings& settings) {
  if (settings.torches.empty()) throw UsageError("prepare needs --torch PATH");
  catch_interrupts();
  for (const std::string& path : settings.torches) {
    const TorchInstall torch = find_torch_at(path);
    for (const TorchLibrary library : {TorchLibrary::adapter, TorchLibrary::selftest})
      LibraryCache::install(torch_recipe(library, torch));
  }
  return 0;
}

/// A reader that has gone, as `head` does, is no failure.
void print(const std::string& text) {
  if (!write_all(STDOUT_FILENO, text) && errno != EPIPE) throw CannotCheck(with_errno("cannot write to stdout", errno));
}

bool runs_program(const Invocation& invocation) {
  return invocation.probe != nullptr && invocation.probe->traits.runs_program;
}

/// The ranks of a job share one command line, and each needs a file of its own.
std::string output_path(const Invocation& invocation) {
  if (!runs_program(invocation)) return invocation.output;
  const std::string rank = launcher_rank();
  return replaced(replaced(invocation.output, "{host}", describe_platform().host), "{rank}", rank.empty() ? "0" : rank);
}

/// Where a report goes. It is found to be writable before the work starts.
class Destination {
 public:
  explicit Destination(const Invocation& invocation)
      : format_(invocation.format), text_on_stderr_(runs_program(invocation) && format_ == Format::text) {
    if (!invocation.output.empty()) file_.emplace("--output", output_path(invocation));
  }

  /// JSON Lines on stdout are printed as the results come.
  [[nodiscard]] bool streams() const { return format_ == Format::jsonl && !file_; }

  /// What cannot go to its file goes to stdout, so that the run is not lost.
  void deliver(const std::string& text) const {
    const bool colour = format_ == Format::text && isatty(text_on_stderr_ ? STDERR_FILENO : STDOUT_FILENO) != 0 &&
                        environment_variable("NO_COLOR").empty() && environment_variable("TERM") != "dumb";
    if (!file_ && text_on_stderr_) return void(write_all(STDERR_FILENO, colour ? with_colour(text) : text));
    if (!file_) return print(colour ? with_colour(text) : text);
    try {
      file_->write(text);
    } catch (const CannotCheck&) {
      print(text);
      throw;
    }
  }

  void deliver(const Report& report) const {
    const std::array formatters{format_text,  format_json,       format_json_lines,
                                format_junit, format_prometheus, format_html};
    if (!streams()) deliver(formatters.at(static_cast<std::size_t>(format_))(report));
    if (file_) tell(format_summary(report));
  }

 private:
  Format format_;
  bool text_on_stderr_;  ///< stdout is the program's
  std::optional<OutputFile> file_;
};

void write_repro(const Run& run, const Invocation& invocation, const OutputFile& file) {
  if (!run.first_failure) return tell("nothing was found, so " + quote(invocation.repro) + " was not written");
  const auto& [program, result] = *run.first_failure;
  file.write(format_repro_script(program, result, invocation.settings.libraries, invocation.settings.threads));
}

int compare(const Invocation& invocation) {
  const Destination destination(invocation);
  CompareOptions options = invocation.compare;
  options.strict = invocation.settings.strict;
  const Comparison comparison = compare_reports(or_default<std::string>(invocation.operands, "-"), options);
  const auto formatter = invocation.format == Format::html ? format_comparison_html : format_comparison_json;
  destination.deliver(invocation.format == Format::text ? format_comparison_text(comparison) : formatter(comparison));
  return comparison.exit_code();
}

Run run_cases(const Invocation& invocation, const std::optional<Checklist>& checklist, const Destination& destination) {
  ProgressLine progress;
  Observer observer{.progress = [&](std::size_t done, std::size_t total) { progress.update(done, total); }};
  if (runs_program(invocation)) observer = {};
  if (destination.streams()) {
    observer.added = [&](const Report& report) {
      progress.wipe();
      print(format_json_line(report, report.results.back()));
    };
  }
  if (checklist) return {checklist->run(observer)};
  Session session(observer);
  session.run(session.plan(*invocation.probe, invocation.planner, invocation.settings));
  return session.finish();
}

int execute(const Invocation& invocation) {
  if (invocation.action == Action::prepare) return prepare(invocation.settings);
  if (invocation.action == Action::compare) return compare(invocation);
  const Destination destination(invocation);
  std::optional<OutputFile> repro;
  std::optional<Checklist> checklist;
  if (!invocation.repro.empty()) repro.emplace("--repro", invocation.repro);
  if (invocation.action == Action::check) checklist.emplace(invocation);
  const Words warnings = checklist ? checklist->warnings() : Words();
  for (const std::string& warning : warnings) tell("warning: " + warning);
  if (invocation.action == Action::manual || invocation.check.list) {
    destination.deliver(checklist ? checklist->as_plan() : generate_manual(invocation.operands[0]));
    return invocation.settings.strict && !warnings.empty() ? kExitNotChecked : 0;
  }

  if (!runs_program(invocation)) catch_interrupts();
  const Run run = run_cases(invocation, checklist, destination);
  throw_if_interrupted();
  const int exit_code = Tally(run.report).exit_code();
  try {
    destination.deliver(run.report);
    if (repro) write_repro(run, invocation, *repro);
  } catch (const CannotCheck& error) {
    tell(error.what());
    return exit_code == 0 ? kExitNotChecked : exit_code;
  }
  return exit_code;
}

void prepare_process() {
  // A closed standard descriptor would be handed out again, and the report would go into a socket.
  for (int fd = open("/dev/null", O_RDONLY | O_CLOEXEC); fd >= 0; fd = open("/dev/null", O_RDONLY | O_CLOEXEC)) {
    if (fd <= STDERR_FILENO) continue;
    close(fd);
    break;
  }
  remember_inherited_signals();
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  std::signal(SIGCHLD, SIG_DFL);
}

int run(const Words& words) {
  prepare_process();
  try {
    const auto parsed = parse_command_line(words);
    if (const auto* invocation = std::get_if<Invocation>(&parsed)) return execute(*invocation);
    print(std::get<Reply>(parsed).text);
    return 0;
  } catch (const Interrupted&) {
    die_of_interrupt();
  } catch (const UsageError& error) {
    tell(error.what());
    return kExitUsage;
  } catch (const std::exception& error) {
    tell(error.what());
    return kExitNotChecked;
  }
}

}  // namespace
}  // namespace memprobe

int main(int argc, char** argv) { return memprobe::run({argv + 1, argv + argc}); }

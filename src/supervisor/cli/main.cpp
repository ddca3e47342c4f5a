#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <csignal>
#include <optional>

#include "common/base/errors.h"
#include "supervisor/cli/check.h"
#include "supervisor/cli/command_line.h"
#include "supervisor/cli/destination.h"
#include "supervisor/cli/manuals.h"
#include "supervisor/cli/output_file.h"
#include "supervisor/cli/progress_line.h"
#include "supervisor/cli/record.h"
#include "supervisor/engine/session.h"
#include "supervisor/fleet/baseline.h"
#include "supervisor/fleet/saved_report.h"
#include "supervisor/libtorch/library_cache.h"
#include "supervisor/process/interrupt.h"
#include "supervisor/process/keeper.h"
#include "supervisor/program/running_jobs.h"
#include "supervisor/report/comparison_formats.h"
#include "supervisor/report/operator_list.h"
#include "supervisor/report/repro_script.h"
#include "supervisor/report/tally.h"

namespace memprobe {
namespace {

constexpr int kExitUsage = 2;
constexpr int kExitNotChecked = 3;

int prepare(const Settings& settings) {
  if (settings.torches.empty()) throw UsageError("prepare needs --torch PATH");
  catch_interrupts();
  for (const std::string& path : settings.torches) {
    const TorchInstall torch = find_torch_at(path);
    for (const TorchLibrary library : {TorchLibrary::adapter, TorchLibrary::selftest})
      LibraryCache::install(torch_recipe(library, torch));
    if (!torch.python.empty() && !torch.cuda_version.empty())
      LibraryCache::install(torch_recipe(TorchLibrary::values, torch));
  }
  return 0;
}

void write_repro(const Run& run, const Invocation& invocation, const OutputFile& file) {
  if (!run.first_failure) return tell("nothing was found, so " + quote(invocation.repro) + " was not written");
  const auto& [work, result] = *run.first_failure;
  file.write(format_repro_script(work, result, invocation.settings));
}

int compare(const Invocation& invocation) {
  const Destination destination(invocation);
  CompareOptions options = invocation.compare;
  options.strict = invocation.settings.strict;
  const Comparison comparison = compare_reports(or_default<std::string>(invocation.operands, "-"), options);
  destination.deliver([&](Format format) {
    const auto formatter = format == Format::html ? format_comparison_html : format_comparison_json;
    return format == Format::text ? format_comparison_text(comparison) : formatter(comparison);
  });
  return comparison.exit_code();
}

int list(const Invocation& invocation) {
  const Destination destination(invocation);
  catch_interrupts();
  const std::vector<ListedOperator> operators = list_operators(invocation.operands, invocation.settings);
  destination.deliver([&](Format format) {
    return format == Format::json ? format_operators_json(operators) : format_operators_text(operators);
  });
  return 0;
}

/// Operators end in any order. Failures on the best-formed input go first.
void sort_hunt(Report& report) {
  const auto rank = [](const Result& result) {
    const bool has_finding = !result.findings.empty() && result.input_class;
    return std::tuple(result.torch_position, has_finding ? static_cast<int>(*result.input_class) : INT_MAX,
                      std::string_view(result.id));
  };
  std::sort(report.results.begin(), report.results.end(),
            [&](const Result& a, const Result& b) { return rank(a) < rank(b); });
}

int ask_for_report(const Invocation& invocation) {
  const Destination destination(invocation);
  JobAnswer reply;
  destination.deliver([&](Format format) {
    return (reply = ask_running_job(invocation.job_pid, static_cast<std::uint32_t>(format))).report;
  });
  return reply.exit_code;
}

int deliver_whole(const Report& report, const Destination& destination) {
  for (const Result& result : report.results) destination.streams(result) ? destination.stream(report, result) : void();
  destination.deliver(report);
  return Tally(report).exit_code();
}

int show_saved_report(const Invocation& invocation) {
  const Report report = read_saved_report(invocation.operands[0]);
  const auto has_profile = [](const Result& one) { return one.peak || one.heap || one.params.contains("leaks"); };
  if (invocation.settings.writes_profile && std::ranges::none_of(report.results, has_profile))
    throw UsageError("--format pprof is for a report of run --peak, run --leaks, fit or inspect");
  return deliver_whole(report, Destination(invocation));
}

int inspect_processes(const Invocation& invocation) {
  const Destination destination(invocation);
  Baseline baseline;
  baseline.read(invocation.settings.baselines);
  if (!invocation.settings.baselines.empty() && baseline.heaps().empty())
    throw UsageError("the baseline has no look at a process; write one with inspect --format json");
  catch_interrupts();
  Session session({});
  std::vector<Result> results = inspect(invocation.inspect);
  if (!baseline.heaps().empty()) compare_with_saved(baseline.heaps(), results);
  for (Result& result : results) {
    baseline.excuse(result);
    result.strict = invocation.settings.strict;
    session.add(std::move(result));
  }
  return deliver_whole(session.finish().report, destination);
}

void answer(const Report& report, Inquiry& inquiry, Destination& destination) {
  if (!inquiry.format) {
    inquiry.answer = destination.hand_to_test(report);
  } else if (*inquiry.format <= static_cast<std::uint32_t>(Format::pprof)) {
    inquiry.answer = format_report(report, static_cast<Format>(*inquiry.format)) + '\0' +
                     static_cast<char>(Tally(report).exit_code());
  }
}

/// Scripts around pytest know its codes, so under the plugin memprobe's only stands in for a success.
int exit_code_of(const Report& report) {
  constexpr int kHighestCodeOfPytest = 6;
  const int own = Tally(report).exit_code();
  if (!is_for_plugin(report)) return own;
  const int pytests = report.results[0].metrics.value("exit_code", 0);
  return pytests != 0 && pytests <= kHighestCodeOfPytest ? pytests : own;
}

Run run_cases(Invocation& invocation, const std::optional<Checklist>& checklist, Destination& destination) {
  Baseline baseline;
  baseline.read(invocation.settings.baselines);
  invocation.settings.rewrites_output = destination.can_rewrite();
  invocation.settings.baseline_peaks = baseline.peaks(invocation.settings.names_a_gpu);
  std::optional<OutputFile> plan;
  if (!invocation.record.empty()) plan.emplace("--record", path_for_rank(invocation.record));
  auto progress = invocation.settings.searches ? ProgressLine("operators", 1) : ProgressLine("cases", 2);
  const Observer observer{.progress = [&](std::size_t done, std::size_t total) { progress.update(done, total); },
                          .amend =
                              [&](Result& result) {
                                if (plan) save_recording(*plan, result);
                                baseline.excuse(result);
                              },
                          .added =
                              [&](const Report& report) {
                                if (!destination.streams(report.results.back())) return;
                                progress.wipe();
                                destination.stream(report, report.results.back());
                              },
                          .so_far =
                              [&](Report& report, const ProgramReport& seen) {
                                baseline.excuse(report.results.back());
                                if (seen.inquiry != nullptr) return answer(report, *seen.inquiry, destination);
                                progress.wipe();
                                destination.deliver_partial(report, seen.asks_verdict);
                              }};
  if (checklist) return {checklist->run(observer)};
  Session session(observer);
  Plan planned = session.plan(*invocation.probe, invocation.planner, invocation.settings);
  try {
    session.run(std::move(planned));
  } catch (const Interrupted&) {
    if (!invocation.settings.searches) throw;
  }
  Run run = session.finish();
  if (invocation.settings.searches) sort_hunt(run.report);
  return run;
}

int execute(Invocation& invocation) {
  if (invocation.action == Action::ops) return list(invocation);
  if (invocation.action == Action::prepare) return prepare(invocation.settings);
  if (invocation.action == Action::compare) return compare(invocation);
  if (invocation.action == Action::report)
    return invocation.operands.empty() ? ask_for_report(invocation) : show_saved_report(invocation);
  if (invocation.action == Action::inspect) return inspect_processes(invocation);
  if (invocation.runs_program()) split_off_supervisor();
  read_given_calls(invocation);
  Destination destination(invocation);
  std::optional<OutputFile> repro;
  std::optional<Checklist> checklist;
  if (!invocation.repro.empty()) repro.emplace("--repro", path_for_rank(invocation.repro));
  if (invocation.action == Action::check) checklist.emplace(invocation);
  const Words warnings = checklist ? checklist->warnings() : Words();
  for (const std::string& warning : warnings) tell("warning: " + warning);
  if (invocation.action == Action::manual || invocation.check.list) {
    destination.deliver(
        [&](Format) { return checklist ? checklist->as_plan() : generate_manual(invocation.operands[0]); });
    return invocation.settings.strict && !warnings.empty() ? kExitNotChecked : 0;
  }

  if (!invocation.runs_program()) catch_interrupts();
  const Run run = run_cases(invocation, checklist, destination);
  if (!invocation.settings.searches) throw_if_interrupted();
  int exit_code = exit_code_of(run.report);
  try {
    destination.deliver(run.report);
    if (repro) write_repro(run, invocation, *repro);
  } catch (const CannotCheck& error) {
    tell(error.what());
    if (exit_code == 0) exit_code = kExitNotChecked;
  }
  throw_if_interrupted();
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
    auto parsed = parse_command_line(words);
    if (auto* invocation = std::get_if<Invocation>(&parsed)) return execute(*invocation);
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

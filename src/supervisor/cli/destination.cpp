#include "supervisor/cli/destination.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "common/base/errors.h"
#include "memprobe/test_record.h"
#include "supervisor/process/machine.h"
#include "supervisor/report/headlines.h"
#include "supervisor/report/html/html.h"
#include "supervisor/report/json.h"
#include "supervisor/report/junit.h"
#include "supervisor/report/pprof.h"
#include "supervisor/report/prometheus.h"
#include "supervisor/report/summary.h"
#include "supervisor/report/text.h"
#include "supervisor/verdict/fingerprint.h"

namespace memprobe {
namespace {

std::string coloured_for(int stream, const std::string& text) {
  const bool colour =
      isatty(stream) != 0 && environment_variable("NO_COLOR").empty() && environment_variable("TERM") != "dumb";
  return colour ? with_colour(text) : text;
}

}  // namespace

void tell(const std::string& message) {
  std::string text = "memprobe: ";
  for (std::size_t start = 0; start < message.size();) {
    const std::size_t end = std::min(message.find('\n', start), message.size());
    text += printable(message.substr(start, end - start)) + "\n";
    start = end + 1;
  }
  write_all(STDERR_FILENO, text);
}

void print(const std::string& text) {
  if (!write_all(STDOUT_FILENO, text) && errno != EPIPE) throw CannotCheck(with_errno("cannot write to stdout", errno));
}

std::string path_for_rank(const std::string& path) {
  const std::string rank = launcher_rank();
  return replaced(replaced(path, "{host}", describe_platform().host), "{rank}", rank.empty() ? "0" : rank);
}

std::string format_report(const Report& report, Format format, const std::string& file_name) {
  switch (format) {
    case Format::json: return format_json(report);
    case Format::jsonl: return format_json_lines(report);
    case Format::junit: return format_junit(report);
    case Format::prometheus: return format_prometheus(report, file_name);
    case Format::html: return format_html(report);
    case Format::pprof: return format_pprof(report);
    case Format::text: break;
  }
  return format_text(report);
}

bool is_for_plugin(const Report& report) {
  return report.results.size() == 1 && report.results[0].params.contains("pytest");
}

Destination::Destination(const Invocation& invocation) : text_on_stderr_(invocation.runs_program()) {
  for (const Output& output : invocation.outputs) {
    const std::string path = path_for_rank(output.path);
    if (path.empty()) on_stdout_ = output.format;
    if (!path.empty()) targets_.push_back({output.format, std::filesystem::path(path).stem(), {"--output", path}});
  }
  if (on_stdout_ == Format::pprof && isatty(STDOUT_FILENO) != 0)
    throw UsageError("--format pprof is not text; give --output FILE");
  streams_failures_ = invocation.settings.searches && on_stdout_ == Format::text;
}

bool Destination::can_rewrite() const {
  return std::ranges::any_of(targets_, [](const Target& one) { return one.file.is_regular(); });
}

bool Destination::streams(const Result& result) const {
  return streams_failures_ ? result.status == Status::fail : on_stdout_ == Format::jsonl;
}

void Destination::stream(const Report& report, const Result& result) const {
  show(streams_failures_ ? format_failure(report, result) : format_json_line(report, result));
}

void Destination::show(const std::string& text) const {
  if (on_stdout_ != Format::text) return print(text);
  text_on_stderr_ ? void(write_all(STDERR_FILENO, coloured_for(STDERR_FILENO, text)))
                  : print(coloured_for(STDOUT_FILENO, text));
}

/// One file that fails does not cost the others.
void Destination::write_files(const std::function<std::string(const Target&)>& text_for) const {
  Words failures;
  for (const Target& target : targets_) {
    const std::string text = text_for(target);
    try {
      target.file.write(text);
    } catch (const CannotCheck& error) {
      if (failures.empty() && !on_stdout_) print(text);
      failures.emplace_back(error.what());
    }
  }
  if (!failures.empty()) throw CannotCheck(join(failures, "\n"));
}

void Destination::deliver(const std::function<std::string(Format)>& text_in) const {
  if (on_stdout_) show(text_in(*on_stdout_));
  write_files([&](const Target& target) { return text_in(target.format); });
}

std::string Destination::hand_to_test(const Report& report) {
  std::string text;
  for (const Finding& finding : report.results.back().findings) {
    if (!finding.program || finding.program->tests.empty()) continue;
    handed_to_tests_.emplace(fingerprint(finding), finding.program->tests[0]);
    text += format_finding(report, finding) + kFindingEnd;
  }
  return text;
}

/// Above 1, pytest has said itself why no test ran to its end.
void Destination::tell_what_tests_did_not(const Report& report) const {
  const Result& result = report.results[0];
  const bool has_news = std::ranges::any_of(result.findings, [&](const Finding& one) {
    return !one.program || one.program->tests.empty() ||
           !handed_to_tests_.contains({fingerprint(one), one.program->tests[0]});
  });
  const bool is_unchecked = result.obstacle || result.without_findings.obstacle;
  const int code = result.metrics.value("exit_code", 0);
  if (has_news || (is_unchecked && (code <= 1 || code > 128))) {
    write_all(STDERR_FILENO, coloured_for(STDERR_FILENO, format_text(report)));
  } else if (!is_unchecked) {
    tell(result.detector_summary);
  }
}

void Destination::deliver(const Report& report) const {
  if (is_for_plugin(report) && text_on_stderr_) {
    tell_what_tests_did_not(report);
  } else if (on_stdout_ && on_stdout_ != Format::jsonl) {
    show(streams_failures_ ? format_text_after_failures(report) : format_report(report, *on_stdout_));
  }
  write_files([&](const Target& target) { return format_report(report, target.format, target.name); });
  if (on_stdout_ || (is_for_plugin(report) && text_on_stderr_)) return;
  write_all(STDERR_FILENO, coloured_for(STDERR_FILENO, format_headlines(report)));
  tell(format_summary(report));
}

void Destination::deliver_partial(const Report& report, bool is_verdict) {
  Result news = report.results.back();
  // A cache may yet level off, so growth is no news to break into the program's output with.
  std::erase_if(news.findings, [&](const Finding& one) {
    return is_about_growth(one) || !printed_findings_.insert(fingerprint(one)).second;
  });
  if (news.findings.empty() && !news.peak && !is_verdict) return;
  for (const Target& target : targets_) {
    try {
      if (target.file.is_regular()) target.file.write(format_report(report, target.format, target.name));
    } catch (const CannotCheck& error) {
      tell(error.what());
    }
  }
  if (!news.findings.empty() && !is_for_plugin(report))
    write_all(STDERR_FILENO, coloured_for(STDERR_FILENO, format_news(report, news)));
}

}  // namespace memprobe

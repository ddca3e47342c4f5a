#include "supervisor/cli/destination.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "common/base/errors.h"
#include "memprobe/test_record.h"
#include "supervisor/process/machine.h"
#include "supervisor/report/html/html.h"
#include "supervisor/report/json.h"
#include "supervisor/report/junit.h"
#include "supervisor/report/pprof.h"
#include "supervisor/report/prometheus.h"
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

Destination::Destination(const Invocation& invocation)
    : format_(invocation.format),
      file_name_(std::filesystem::path(path_for_rank(invocation.output)).stem()),
      text_on_stderr_(invocation.runs_program() && format_ == Format::text),
      streams_failures_(invocation.settings.searches && format_ == Format::text && invocation.output.empty()) {
  if (format_ == Format::pprof && invocation.output.empty() && isatty(STDOUT_FILENO) != 0)
    throw UsageError("--format pprof is not text; give --output FILE");
  if (!invocation.output.empty()) file_.emplace("--output", path_for_rank(invocation.output));
}

bool Destination::streams(const Result& result) const {
  return streams_failures_ ? result.status == Status::fail : format_ == Format::jsonl && !file_;
}

void Destination::stream(const Report& report, const Result& result) const {
  deliver(streams_failures_ ? format_failure(report, result) : format_json_line(report, result));
}

void Destination::deliver(const std::string& text) const {
  if (!file_ && text_on_stderr_) return void(write_all(STDERR_FILENO, coloured_for(STDERR_FILENO, text)));
  if (!file_) return print(format_ == Format::text ? coloured_for(STDOUT_FILENO, text) : text);
  try {
    file_->write(text);
  } catch (const CannotCheck&) {
    print(text);
    throw;
  }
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
  if (is_for_plugin(report)) {
    tell_what_tests_did_not(report);
    return file_ ? deliver(format_report(report, format_, file_name_)) : void();
  }
  if (format_ != Format::jsonl || file_)
    deliver(streams_failures_ ? format_text_after_failures(report) : format_report(report, format_, file_name_));
  if (file_) tell(format_summary(report));
}

void Destination::deliver_partial(const Report& report, bool is_verdict) {
  Result news = report.results.back();
  // A cache may yet level off, so growth is no news to break into the program's output with.
  std::erase_if(news.findings, [&](const Finding& one) {
    return is_about_growth(one) || !printed_findings_.insert(fingerprint(one)).second;
  });
  if (news.findings.empty() && !news.peak && !is_verdict) return;
  try {
    if (file_ && can_rewrite()) file_->write(format_report(report, format_, file_name_));
  } catch (const CannotCheck& error) {
    tell(error.what());
  }
  if (!news.findings.empty() && !is_for_plugin(report))
    write_all(STDERR_FILENO, coloured_for(STDERR_FILENO, format_news(report, news)));
}

}  // namespace memprobe

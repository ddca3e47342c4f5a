#include "supervisor/fleet/saved_report.h"

#include <fmt/format.h>

#include <ctime>

#include "common/base/errors.h"
#include "common/base/files.h"
#include "common/base/plan_text.h"
#include "supervisor/fleet/old_releases.h"
#include "supervisor/fleet/report_stream.h"
#include "supervisor/fleet/saved_result.h"

namespace memprobe {
namespace {

/// No report is nested nearly as deep, and copying a deeper one would overflow the stack.
constexpr int kMostReportDepth = 64;

std::string without_code(const Json::exception& error) {
  const std::string text = error.what();
  return text.substr(text.find("] ") + 2);
}

Json parse_shallow(const std::string& text) {
  return Json::parse(text, [](int depth, Json::parse_event_t, Json&) {
    if (depth > kMostReportDepth) throw UsageError("it is nested too deeply for a report");
    return true;
  });
}

/// One for JSON, and one for each line of JSON Lines.
std::vector<Json> documents_in(const std::string& text) {
  const Words lines = split(text, '\n');
  const auto first = std::ranges::find_if_not(lines, &std::string::empty);
  if (first == lines.end()) throw UsageError("it is empty");
  std::size_t number = 0;
  try {
    if (!Json::accept(*first)) return std::vector<Json>(1, parse_shallow(text));
    std::vector<Json> documents;
    for (const std::string& line : lines) {
      ++number;
      if (!line.empty()) documents.push_back(parse_shallow(line));
    }
    return documents;
  } catch (const Json::exception& error) {
    throw UsageError(number == 0 ? without_code(error)
                                 : replaced(without_code(error), "at line 1,", fmt::format("at line {},", number)));
  }
}

template <typename Read>
void read_part(const std::string& place, Read read) {
  try {
    read();
  } catch (const Json::exception& error) {
    throw UsageError(fmt::format("{} is damaged: {}", place, without_code(error)));
  } catch (const UsageError& error) {
    throw UsageError(fmt::format("{} is damaged: {}", place, error.what()));
  }
}

void read_heading(const Json& saved, Report& report) {
  const std::string started = saved.at("started");
  report.version = saved.value("version", "");
  report.started = started;
  if (std::tm time{}; strptime(started.c_str(), "%Y-%m-%dT%H:%M:%SZ", &time) != nullptr)
    report.started_unix_seconds = timegm(&time);
  report.duration_seconds = saved.value("duration_seconds", 0.0);
  report.partial = saved.value("partial", false);
  report.platform = saved_platform(saved.at("platform"));
}

}  // namespace

void require_known_schema(const Json& schema) {
  if (schema.is_number() && schema > 1) throw UsageError("a newer memprobe wrote it, with the schema " + schema.dump());
  if (schema != 1)
    throw UsageError(
        fmt::format("its schema is {}, where memprobe writes the number 1", abbreviate(schema.dump(), 40)));
}

Report parse_saved_report(std::string_view bytes) {
  Report report;
  for (const Json& saved : documents_in(decode_text(bytes))) {
    if (!saved.is_object() || !saved.contains("schema") || !(saved.contains("results") || saved.contains("probe")))
      throw UsageError("it is no report of a run; write one with --output FILE.json");
    require_known_schema(saved.at("schema"));
    const std::string earlier_run = report.started + report.platform.host;
    read_part("its heading", [&] { read_heading(saved, report); });
    if (!earlier_run.empty() && (saved.contains("results") || earlier_run != report.started + report.platform.host))
      throw UsageError("it holds several runs; memprobe compare reads those");
    const auto add = [&](const Json& result) {
      read_part(fmt::format("result {}", report.results.size() + 1),
                [&] { report.results.push_back(saved_result(result)); });
    };
    saved.contains("results") ? void(std::ranges::for_each(saved.at("results"), add)) : add(saved);
    mark_strict_before_0_4_0(saved, report);
  }
  return report;
}

Report read_saved_report(const std::string& path) {
  const auto bytes = read_input(path, ReportStream::kMaxObjectBytes);
  if (!bytes) throw UsageError(with_errno("cannot read " + quote(path), errno));
  try {
    return parse_saved_report(*bytes);
  } catch (const UsageError& error) {
    throw UsageError(fmt::format("cannot show {}: {}", quote(path), error.what()));
  }
}

}  // namespace memprobe

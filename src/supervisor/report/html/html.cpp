#include "supervisor/report/html/html.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "common/base/names.h"
#include "common/base/numbers.h"
#include "supervisor/report/finding_lines.h"
#include "supervisor/report/heap_lines.h"
#include "supervisor/report/html/flame_graph.h"
#include "supervisor/report/html/html_page.h"
#include "supervisor/report/html/peak_html.h"
#include "supervisor/report/html/plot.h"
#include "supervisor/report/peak/peak_lines.h"
#include "supervisor/report/peak/resident_lines.h"
#include "supervisor/report/summary.h"
#include "supervisor/report/tally.h"
#include "supervisor/report/text.h"
#include "supervisor/verdict/frames.h"
#include "supervisor/verdict/holders/heap_rows.h"

namespace memprobe {
namespace {

constexpr std::size_t kMaxOpenRows = 50;

std::string case_name(const Result& result) {
  return fmt::format("{}  {}  {}{}", result.probe, result.device, result.title,
                     result.torch.empty() ? "" : "  (torch " + result.torch + ")");
}

/// Each has a plot of its own, or the gap between two would flatten their growth.
template <typename Point>
void add_curve(pugi::xml_node parent, const char* name, const std::string& whose, const std::vector<Point>& curve,
               std::int64_t Point::*bytes) {
  PlotPoints points;
  for (const Point& point : curve) points.emplace_back(point.seconds, point.*bytes);
  if (points.size() < 2 || std::ranges::all_of(curve, [&](const Point& point) { return point.*bytes == 0; })) return;
  Plot(parent, fmt::format("The {} memory of {}", name, whose), points).add_line(name, name, points);
}

Words whole_stack(const Finding& finding) {
  Words lines;
  for (const Frame& frame : finding.stack) {
    lines.push_back(fmt::format("{}  ({})", frame.function,
                                frame.file.empty() ? frame.module : fmt::format("{}:{}", frame.file, frame.line)));
  }
  for (const Frame& frame : finding.program.value_or(ProgramPlace{}).python_stack)
    lines.push_back(fmt::format("{}  ({})", frame.function, line_of(frame, frame.file)));
  return lines;
}

void add_finding(pugi::xml_node section, const Result& result, const Finding& finding) {
  pugi::xml_node article = add_element(section, "article", "", "fail");
  add_element(add_element(article, "p"), "strong", finding.message + repeats_of(finding));
  add_element(article, "p", case_name(result), "faint");
  if (const Words places = finding_lines(finding); !places.empty()) add_element(article, "pre", join(places, "\n"));
  const Words stack = whole_stack(finding);
  if (stack.empty()) return;
  pugi::xml_node details = article.append_child("details");
  add_element(details, "summary", "The whole stack");
  add_element(details, "pre", join(stack, "\n"));
}

void add_findings_by_kind(pugi::xml_node body, const Report& report) {
  std::map<FindingKind, pugi::xml_node> sections;
  for (const Result& result : report.results) {
    for (const Finding& finding : result.findings) {
      pugi::xml_node& section = sections[finding.kind];
      if (section.empty()) add_element(section = body.append_child("section"), "h2", name_of(finding.kind), "fail");
      add_finding(section, result, finding);
    }
  }
}

void add_holders(pugi::xml_node body, const std::string& title, const std::vector<HeapHolder>& holders) {
  if (holders.empty()) return;
  add_element(body, "h2", title);
  pugi::xml_node table = body.append_child("table");
  for (const HeapHolder& one : holders) {
    const pugi::xml_node row = table.append_child("tr");
    for (const std::string& text :
         {signed_size(one.change_bytes.value_or(0)), roughly_size(one.amount.bytes), what_is_held(one)})
      add_element(row, "th", text);
    const pugi::xml_node cell = add_element(row, "td");
    add_element(cell, "p", name_in(one));
    for (const std::string& text : {details_of(one), advice_for(one)}) {
      if (!text.empty()) add_element(cell, "p", text, "faint");
    }
  }
}

void add_holder_sections(pugi::xml_node body, const Result& result) {
  for (const Peak* peak : peaks_of(result)) {
    if (peak->held_at_end) add_holders(body, "Still held when the script ended", *peak->held_at_end);
  }
  if (!describe_inspected_job(result).empty()) add_element(body, "p", describe_inspected_job(result));
  if (!result.heap) return;
  add_holders(body, "Who holds the memory of " + result.title, result.heap->holders);
  for (const std::string& text : describe_beyond_holders(*result.heap)) add_element(body, "p", text);
}

void add_result_row(pugi::xml_node table, const Result& result) {
  pugi::xml_node row = table.append_child("tr");
  add_element(add_element(row, "td"), "p", case_name(result));
  const pugi::xml_node cell = add_element(row, "td");
  if (result.status == Status::pass && result.expected_findings.empty()) add_element(cell, "p", result.summary);
  for (const Finding& finding : result.expected_findings)
    add_element(cell, "p", "as expected, " + name_of(finding.kind) + ": " + finding.message);
  if (!result.reason.empty()) add_element(cell, "p", result.reason);
  if (result.status == Status::fail) add_element(cell, "pre", result.reproduce);
  for (const std::string& note : result.notes) add_element(cell, "p", "note: " + note, "faint");
}

void add_results(pugi::xml_node body, const Report& report, Status status, const std::string& title) {
  const std::uint64_t count = Tally(report).count(status);
  if (count == 0) return;
  add_element(body, "h2", fmt::format("{} {}", count, title), name_of(status));
  pugi::xml_node parent = body;
  if (count > kMaxOpenRows) add_element(parent = body.append_child("details"), "summary", "List them");
  const pugi::xml_node table = parent.append_child("table");
  for (const Result& result : report.results) {
    if (result.status == status) add_result_row(table, result);
  }
}

void add_platform(pugi::xml_node body, const Report& report) {
  const Platform& platform = report.platform;
  Words gpus;
  for (const GpuInfo& gpu : platform.gpus) gpus.push_back(gpu.name + ", driver " + gpu.driver);
  add_element(body, "h2", "Platform");
  pugi::xml_node table = body.append_child("table");
  for (const auto& [name, value] : {std::pair{"Host", platform.host},
                                    {"Started", report.started},
                                    {"CPU", platform.cpu},
                                    {"Kernel", platform.kernel + " on " + platform.arch},
                                    {"C library", platform.libc},
                                    {"malloc", platform.malloc},
                                    {"torch", join(platform.torches, ", ")},
                                    {"GPUs", join(gpus, "\n")},
                                    {"memprobe", report.version}}) {
    if (value.empty()) continue;
    const pugi::xml_node row = table.append_child("tr");
    add_element(row, "th", name);
    add_element(add_element(row, "td"), "p", value);
  }
}

}  // namespace

std::string format_html(const Report& report) {
  const std::string status = name_of(Tally(report).status());
  const HtmlPage page("memprobe: " + status + " on " + report.platform.host);
  const pugi::xml_node body = page.body();
  add_element(body, "h1", "memprobe: " + status, status);
  add_element(body, "p", format_summary(report));
  for (const Result& result : report.results) {
    for (const Peak* peak : peaks_of(result)) add_peak_sections(body, result, *peak);
    add_holder_sections(body, result);
    const MemoryCurves& curves = result.curves;
    add_curve(body, "live", curves.process_name, curves.process, &MemoryPoint::live_bytes);
    add_curve(body, "resident", curves.process_name, curves.process, &MemoryPoint::resident_bytes);
    if (curves.processes < 2) continue;
    add_curve(body, "resident", "all processes", curves.job, &JobPoint::bytes);
    add_curve(body, "shared", "all processes", curves.job, &JobPoint::shared_bytes);
  }
  add_findings_by_kind(body, report);
  add_results(body, report, Status::fail, "failed");
  add_results(body, report, Status::error, "not checked");
  add_results(body, report, Status::rejected, "rejected");
  add_results(body, report, Status::skip, "skipped");
  add_results(body, report, Status::pass, "passed");
  add_platform(body, report);
  if (std::ranges::any_of(report.results, [](const Result& one) { return one.peak.has_value(); }))
    add_flame_script(body);
  return page.text();
}

}  // namespace memprobe

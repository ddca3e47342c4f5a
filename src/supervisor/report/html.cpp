#include "supervisor/report/html.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "common/base/names.h"
#include "supervisor/report/finding_lines.h"
#include "supervisor/report/html_page.h"
#include "supervisor/report/tally.h"
#include "supervisor/report/text.h"

namespace memprobe {
namespace {

constexpr std::size_t kMaxOpenRows = 50;

// The plot within its picture.
constexpr double kPlotLeft = 80;
constexpr double kPlotRight = 940;
constexpr double kPlotTop = 30;
constexpr double kPlotBottom = 250;

std::string case_name(const Result& result) {
  return fmt::format("{}  {}  {}{}", result.probe, result.device, result.title,
                     result.torch.empty() ? "" : "  (torch " + result.torch + ")");
}

/// Spans some values, from one round number to another.
class Axis {
 public:
  Axis(double least, double most, double least_range) {
    const double range = std::max(most - least, least_range);
    step_ = std::pow(10, std::floor(std::log10(range)));
    step_ /= range < 2 * step_ ? 5 : (range < 5 * step_ ? 2 : 1);
    first_ = std::floor(least / step_) * step_;
    steps_ = static_cast<int>(std::ceil((least + range - first_) / step_));
  }

  [[nodiscard]] int steps() const { return steps_; }
  [[nodiscard]] double mark(int step) const { return first_ + step * step_; }
  [[nodiscard]] double place(double value, double from, double to) const {
    return from + (to - from) * (value - first_) / (steps_ * step_);
  }

 private:
  double step_;
  double first_;
  int steps_;
};

void set_numbers(pugi::xml_node shape, std::initializer_list<std::pair<const char*, double>> numbers) {
  for (const auto& [name, value] : numbers) shape.append_attribute(name) = fmt::format("{:.1f}", value).c_str();
}

void add_label(pugi::xml_node svg, double x, double y, const char* anchor, const std::string& text,
               const std::string& style_class = "") {
  pugi::xml_node label = add_element(svg, "text", text, style_class);
  set_numbers(label, {{"x", x}, {"y", y}});
  label.append_attribute("text-anchor") = anchor;
}

struct PlotLine {
  std::string name;
  bool dashed;
  std::vector<std::pair<double, double>> points;  ///< seconds and MiB
};

template <typename Point>
PlotLine plot_line(const char* name, bool dashed, const std::vector<Point>& curve, std::int64_t Point::*bytes) {
  PlotLine line{name, dashed};
  for (const Point& point : curve)
    line.points.emplace_back(point.seconds, static_cast<double>(point.*bytes) / (1U << 20U));
  return line;
}

void add_plot(pugi::xml_node parent, const std::string& title, const std::vector<PlotLine>& lines) {
  if (lines[0].points.size() < 2) return;
  add_element(parent, "h2", title);
  std::vector<double> all;
  for (const PlotLine& line : lines) {
    for (const auto& [seconds, size] : line.points) all.push_back(size);
  }
  const Axis memory(std::ranges::min(all), std::ranges::max(all), 2);
  const Axis time(lines[0].points.front().first, lines[0].points.back().first, 1e-3);
  const auto x_of = [&](double seconds) { return time.place(seconds, kPlotLeft, kPlotRight); };
  const auto y_of = [&](double size) { return memory.place(size, kPlotBottom, kPlotTop); };

  pugi::xml_node svg = parent.append_child("svg");
  svg.append_attribute("viewBox") = "0 0 980 280";
  svg.append_attribute("role") = "img";
  add_element(svg, "title", title);
  for (int step = 0; step <= memory.steps(); ++step) {
    const double y = y_of(memory.mark(step));
    set_numbers(svg.append_child("line"), {{"x1", kPlotLeft}, {"x2", kPlotRight}, {"y1", y}, {"y2", y}});
    add_label(svg, kPlotLeft - 8, y + 4, "end", fmt::format("{:g} MiB", memory.mark(step)));
  }
  for (int step = 0; step <= time.steps(); ++step)
    add_label(svg, x_of(time.mark(step)), kPlotBottom + 20, "middle", fmt::format("{:g} s", time.mark(step)));
  double legend_x = kPlotLeft;
  for (const PlotLine& line : lines) {
    const char* style = line.dashed ? "resident" : "live";
    std::string points;
    for (const auto& [seconds, size] : line.points) points += fmt::format("{:.1f},{:.1f} ", x_of(seconds), y_of(size));
    add_element(svg, "polyline", "", style).append_attribute("points") = points.c_str();
    add_label(svg, legend_x, kPlotTop - 14, "start", (line.dashed ? "- - - " : "—— ") + line.name, style);
    legend_x += 80;
  }
}

Words whole_stack(const Finding& finding) {
  Words lines;
  for (const Frame& frame : finding.stack) {
    lines.push_back(fmt::format("{}  ({})", frame.function,
                                frame.file.empty() ? frame.module : fmt::format("{}:{}", frame.file, frame.line)));
  }
  for (const Frame& frame : finding.program.value_or(ProgramPlace{}).python_stack)
    lines.push_back(fmt::format("{}  ({}:{})", frame.function, frame.file, frame.line));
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
    const MemoryCurves& curves = result.curves;
    add_plot(body, fmt::format("Memory of {}, in {}", result.title, curves.process_name),
             {plot_line("live", false, curves.process, &MemoryPoint::live_bytes),
              plot_line("resident", true, curves.process, &MemoryPoint::resident_bytes)});
    if (curves.processes < 2) continue;
    add_plot(body, "Memory of all its processes",
             {plot_line("in all", false, curves.job, &JobPoint::bytes),
              plot_line("shared", true, curves.job, &JobPoint::shared_bytes)});
  }
  add_findings_by_kind(body, report);
  add_results(body, report, Status::fail, "failed");
  add_results(body, report, Status::error, "not checked");
  add_results(body, report, Status::rejected, "rejected");
  add_results(body, report, Status::skip, "skipped");
  add_results(body, report, Status::pass, "passed");
  add_platform(body, report);
  return page.text();
}

}  // namespace memprobe

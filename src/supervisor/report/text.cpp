#include "supervisor/report/text.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <span>
#include <sstream>

#include "common/base/names.h"
#include "common/base/text.h"
#include "supervisor/report/curve.h"
#include "supervisor/report/finding_lines.h"
#include "supervisor/report/heap_lines.h"
#include "supervisor/report/peak/peak_lines.h"
#include "supervisor/report/peak/resident_lines.h"
#include "supervisor/report/summary.h"

namespace memprobe {
namespace {

constexpr std::size_t kMaxTableRows = 50;
constexpr std::size_t kMaxReasons = 3;
constexpr std::size_t kMaxTitleLength = 90;
constexpr std::size_t kWidth = 110;

using Results = std::vector<const Result*>;

/// A chain is cut short step by step, so that every operator's name stays.
std::string title_of(const Result& result) {
  if (result.title.size() <= kMaxTitleLength) return printable(result.title);
  Words steps = split(replaced(result.title, " --then ", "\n"), '\n');
  for (std::string& step : steps) {
    const std::size_t name_length = std::min(step.find(' '), step.size());
    step = abbreviate(step, std::max(kMaxTitleLength / steps.size(), name_length + 4));
  }
  return printable(join(steps, " --then "));
}

class Page {
 public:
  explicit Page(const Report& report) : several_torches_(report.platform.torches.size() > 1) {}

  [[nodiscard]] const std::string& text() const { return text_; }

  void line(const std::string& content) {
    text_ += printable(content.substr(0, content.find_last_not_of(' ') + 1)) + "\n";
  }

  void gap() {
    if (!text_.empty() && !text_.ends_with("\n\n")) text_ += "\n";
  }

  /// Lines up the cells of each column.
  void table(const std::vector<Words>& rows) {
    std::vector<std::size_t> widths;
    for (const Words& row : rows) {
      widths.resize(std::max(widths.size(), row.size()));
      for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
    }
    for (const Words& row : rows) {
      std::string content;
      for (std::size_t i = 0; i < row.size(); ++i) content += fmt::format("{:{}}", row[i], widths[i] + 2);
      line(content);
    }
  }

  void passes(const Results& results) {
    std::vector<Words> rows;
    if (results.size() > kMaxTableRows) {
      std::map<std::pair<std::string, std::string>, Results> groups;
      for (const Result* result : results) groups[{result->probe, result->device}].push_back(result);
      for (const auto& [where, group] : groups) {
        const auto fell_back = std::ranges::count_if(group, [](auto* one) { return !one->cpu_fallbacks.empty(); });
        rows.push_back({"pass", where.first, where.second,
                        counted(group.size(), results[0]->cases ? "operator" : "case"),
                        fell_back == 0 ? "" : fmt::format("{} of them fell back to the CPU", fell_back)});
      }
      return table(rows);
    }
    Words notes;
    for (const Result* result : results) {
      std::string summary = result->summary;
      if (!result->expected_findings.empty())
        summary = "found " + name_of(result->expected_findings[0].kind) + ", as expected";
      if (!result->reason.empty()) summary = "rejected, as expected";
      if (!result->cpu_fallbacks.empty())
        summary += (summary.empty() ? "" : "; ") + first_few(result->cpu_fallbacks, 2) + " fell back to the CPU";
      rows.push_back({"pass", result->probe, result->device, title_of(*result), summary});
      for (const std::string& note : result->notes) {
        if (std::find(notes.begin(), notes.end(), note) == notes.end()) notes.push_back(note);
      }
    }
    table(rows);
    for (const Result* result : results) curve(*result);
    for (const std::string& note : notes) paragraph("note: " + note);
  }

  /// Results that were not checked for one reason share an entry.
  void unchecked(const Results& results) {
    std::vector<Results> groups;
    std::map<std::string, std::size_t> group_of;
    for (const Result* result : results) {
      std::string key = result->reason;
      std::erase_if(key, [](char c) { return c >= '0' && c <= '9'; });
      const auto [entry, is_new] = group_of.try_emplace(key + result->torch, groups.size());
      if (is_new) groups.emplace_back();
      groups[entry->second].push_back(result);
    }
    std::stable_sort(groups.begin(), groups.end(),
                     [](const Results& a, const Results& b) { return a.size() > b.size(); });
    std::size_t shown = 0;
    for (std::size_t i = 0; i < groups.size() && (i < kMaxReasons || results[0]->status == Status::error); ++i) {
      gap();
      heading(*groups[i][0], groups[i].size() > 1 ? fmt::format(", and {} more like it", groups[i].size() - 1) : "");
      curve(*groups[i][0]);
      paragraph(groups[i][0]->reason);
      shown += groups[i].size();
    }
    if (shown == results.size()) return;
    gap();
    line(fmt::format("{}  {} more, for other reasons; --json lists them", label_of(results[0]->status),
                     results.size() - shown));
  }

  /// The operators that a hunt left alone. Many are listed by name, under the kind of reason.
  void unhunted(const Results& results) {
    std::map<std::string, Words> names;
    for (const Result* result : results) {
      const bool refused = result->obstacle == Obstacle::cannot_call && results.size() > kMaxTableRows;
      names[refused ? "no call reached their kernels; --json has the reason for each" : result->reason].push_back(
          result->title);
    }
    for (const auto& [reason, titles] : names) {
      gap();
      line(fmt::format("skip  {}  {}  {}", results[0]->probe, results[0]->device,
                       titles.size() == 1 ? titles[0] : counted(titles.size(), "operator")));
      paragraph(reason);
      if (titles.size() > 1) paragraph(join(titles, " "));
    }
  }

  void well_formed(const Results& failures) {
    std::vector<Words> rows;
    for (const Result* result : failures) {
      if (result->input_class != InputClass::arbitrary)
        rows.push_back({" ", name_of(result->findings[0].kind), title_of(*result)});
    }
    if (failures.empty()) return;
    gap();
    line(fmt::format("Failures on given or equivalent input: {} of {}", rows.size(), failures.size()));
    table(rows);
  }

  /// Failures with the same advice share an entry, which gives that advice once.
  void failures(const Results& results) {
    std::vector<Results> groups;
    std::map<std::string, std::size_t> group_of;
    for (const Result* result : results) {
      const std::string advice = result->findings.size() == 1 ? result->findings[0].advice : "";
      const std::size_t group =
          advice.empty() ? groups.size() : group_of.try_emplace(advice, groups.size()).first->second;
      if (group == groups.size()) groups.emplace_back();
      groups[group].push_back(result);
    }
    for (const Results& group : groups) {
      gap();
      for (const Result* result : group) failure(*result, group.size() > 1);
      if (group.size() > 1) paragraph(fmt::format("for all {}: {}", group.size(), group[0]->findings[0].advice));
    }
  }

  /// The results of `inspect` that have holders.
  void processes(const Results& results) {
    for (const Results& group : alike_processes(results)) {
      const Result& first = *group[0];
      Words others;
      for (const Result* one : std::span(group).subspan(1)) others.push_back(one->params.at("pid").dump());
      gap();
      heading(first, first.status == Status::pass ? "  " + first.summary : "");
      if (!others.empty()) paragraph(fmt::format("and {} more like it: {}", others.size(), first_few(others, 8)));
      paragraph(first.reason);
      findings(first, false);
      curve(first);
      for (const std::string& note : first.notes) paragraph("note: " + note);
    }
  }

  /// The results of `fit`, in the order of their cards.
  void cards(const Results& results) {
    for (const Result* result : results) {
      gap();
      heading(*result, result->summary.empty() ? "" : "  " + result->summary);
      paragraph(result->reason);
      findings(*result, false);
      paragraph(describe_card_memory(*result));
      for (const Peak& peak : result->device_peaks) {
        for (const std::string& content : peak_lines(peak)) line("  " + content);
        for (const std::string& content : describe_advice(peak)) paragraph(content);
      }
      if (result->peak && !result->device_peaks.empty())
        paragraph("on the host: " + describe_peak(*result->peak, "peak"));
      for (const std::string& note : result->notes) paragraph("note: " + note);
    }
  }

  void news(const Result& result) {
    heading(result, "  [still running]");
    findings(result, false);
    gap();
  }

  void finding(const Finding& one, bool without_advice) {
    const std::string message = without_advice ? replaced(one.message, "; " + one.advice, "") : one.message;
    paragraph(fmt::format("{}: {}{}", name_of(one.kind), message, repeats_of(one)));
    for (const std::string& place : finding_lines(one)) line("    " + place);
  }

 private:
  void failure(const Result& result, bool without_advice) {
    heading(result, result.input_class ? "  [" + name_of(*result.input_class) + " input]" : "");
    curve(result);
    findings(result, without_advice);
    for (const std::string& note : result.notes) paragraph("note: " + note);
    line("  again: " + result.reproduce);
  }

  void findings(const Result& result, bool without_advice) {
    for (const Finding& one : result.findings) finding(one, without_advice);
  }

  void curve(const Result& result) {
    for (const std::string& bars : curve_lines(result.curves)) line("  " + bars);
    for (const std::string& content : describe_job(result)) paragraph(content);
    for (const Peak* peak : peaks_of(result)) {
      for (const std::string& content : peak_lines(*peak)) line("  " + content);
      for (const std::string& content : describe_advice(*peak)) paragraph(content);
      for (const std::string& content : describe_beyond_live(*peak)) paragraph(content);
      const std::vector<HolderLine> at_end = lines_on_the_end(*peak);
      if (!at_end.empty()) paragraph("still held when the script ended, by a cache, a library or garbage:");
      rows(at_end);
    }
    if (result.heap) rows(holder_lines(result.heap->holders));
    for (const std::string& content : result.heap ? describe_beyond_holders(*result.heap) : Words()) paragraph(content);
    for (const std::string& content : result.at_refusal ? peak_lines(*result.at_refusal, "at the refusal,") : Words())
      line("  " + content);
  }

  void heading(const Result& result, const std::string& suffix) {
    const std::string torch = several_torches_ && !result.torch.empty() ? "  (torch " + result.torch + ")" : "";
    line(fmt::format("{}  {}  {}  {}{}{}", label_of(result.status), result.probe, result.device, title_of(result),
                     suffix, torch));
  }

  void rows(const std::vector<HolderLine>& lines) {
    for (const HolderLine& one : lines) {
      line("  " + one.figures + one.holder);
      paragraph(one.advice, std::string(one.figures.size() + 2, ' '));
    }
  }

  /// Wraps at spaces, with a hanging indent.
  void paragraph(const std::string& content, const std::string& margin = "") {
    std::string current = margin + " ";
    for (const std::string& given_line : split(content, '\n')) {
      for (const std::string& word : split(given_line, ' ')) {
        if (current.size() > margin.size() + 4 && current.size() + word.size() >= kWidth)
          line(std::exchange(current, margin + "   "));
        current += " " + word;
      }
      if (!trim(current).empty()) line(current);
      current = margin + "   ";
    }
  }

  bool several_torches_;
  std::string text_;
};

std::string outcome_of(const Result& result) {
  return result.findings.empty() ? name_of(result.status) : name_of(result.findings[0].kind);
}

/// One row a case and one column a LibTorch, to show where a bug came or went.
std::vector<Words> version_table(const Report& report) {
  Words header{"case"};
  std::vector<Words> rows;
  std::map<std::string, std::size_t> row_of;
  for (const Result& result : report.results) {
    const std::size_t column = result.torch_position + 1;
    header.resize(std::max(header.size(), column + 1), "no torch");
    if (!result.torch.empty()) header[column] = result.torch;
    const auto [entry, is_new] = row_of.try_emplace(result.id.substr(0, result.id.rfind('@')), rows.size());
    if (is_new) rows.push_back({title_of(result) + (result.device == "cpu" ? "" : " on " + result.device)});
    rows[entry->second].resize(column + 1, "-");
    rows[entry->second][column] = outcome_of(result);
  }
  for (Words& row : rows) row.resize(header.size(), "-");
  const auto is_quiet = [](const Words& row) {
    return std::all_of(row.begin() + 1, row.end(),
                       [](const std::string& cell) { return cell == "-" || find_choice(cell, status_names()); });
  };
  if (rows.size() > kMaxTableRows) std::erase_if(rows, is_quiet);
  if (!rows.empty()) rows.insert(rows.begin(), header);
  return rows;
}

enum class Failures { in_full, printed_before };

std::string text_report(const Report& report, Failures failures) {
  std::map<Status, Results> by_status;
  Results unhunted;
  Results inspected;
  Results simulated;
  for (const Result& result : report.results) {
    const bool is_unhunted = result.cases && result.status == Status::skip;
    Results& usual = is_unhunted ? unhunted : by_status[result.status];
    (result.heap ? inspected : (result.simulated ? simulated : usual)).push_back(&result);
  }
  const bool compares = std::any_of(report.results.begin(), report.results.end(),
                                    [](const Result& result) { return result.torch_position > 0; });
  Page page(report);
  if (!inspected.empty() && !describe_inspected_job(report.results[0]).empty())
    page.line(describe_inspected_job(report.results[0]));
  page.processes(inspected);
  page.cards(simulated);
  if (!compares) page.passes(by_status[Status::pass]);
  page.unhunted(unhunted);
  for (const Status status : {Status::skip, Status::rejected, Status::error}) page.unchecked(by_status[status]);
  failures == Failures::in_full ? page.failures(by_status[Status::fail]) : page.well_formed(by_status[Status::fail]);
  page.gap();
  if (compares) page.table(version_table(report));
  page.gap();
  return page.text() + format_summary(report) + "\n";
}

}  // namespace

std::string label_of(Status status) {
  std::string label = name_of(status);
  if (status == Status::fail || status == Status::error)
    std::transform(label.begin(), label.end(), label.begin(), ::toupper);
  return label;
}

std::string with_colour(const std::string& text) {
  static const std::map<std::string, const char*> colours{{"pass", "32"},    {"most", "32"},    {"FAIL", "1;31"},
                                                          {"ODD", "1;31"},   {"ERROR", "1;33"}, {"skip", "2"},
                                                          {"rejected", "33"}};
  std::string coloured;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    const auto colour = colours.find(line.substr(0, line.find("  ")));
    if (colour != colours.end())
      line.replace(0, colour->first.size(), fmt::format("\033[{}m{}\033[0m", colour->second, colour->first));
    coloured += line + "\n";
  }
  return coloured;
}

std::string format_text(const Report& report) { return text_report(report, Failures::in_full); }

std::string format_text_after_failures(const Report& report) { return text_report(report, Failures::printed_before); }

std::string format_finding(const Report& report, const Finding& finding) {
  Page page(report);
  page.finding(finding, false);
  return page.text();
}

std::string format_news(const Report& report, const Result& result) {
  Page page(report);
  page.news(result);
  return page.text();
}

std::string format_failure(const Report& report, const Result& result) {
  Page page(report);
  page.failures({&result});
  return page.text() + "\n";
}

}  // namespace memprobe

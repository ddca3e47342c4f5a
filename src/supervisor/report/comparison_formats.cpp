#include "supervisor/report/comparison_formats.h"

#include <fmt/format.h>

#include "memprobe/report.h"
#include "supervisor/report/html/html_page.h"

namespace memprobe {
namespace {

constexpr std::size_t kMaxListed = 20;

std::string difference_lines(const char* label, const std::vector<Difference>& all, const char* other_side) {
  std::string lines;
  for (std::size_t i = 0; i < std::min(all.size(), kMaxListed); ++i) {
    lines +=
        printable(fmt::format("  {:8} {}: {}; {}: {}", label, all[i].name, all[i].here, other_side, all[i].there)) +
        "\n";
    if (!all[i].message.empty()) lines += std::string(13, ' ') + printable(all[i].message) + "\n";
  }
  return all.size() > kMaxListed
             ? lines + fmt::format("  {:8} {} more; --json lists them\n", label, all.size() - kMaxListed)
             : lines;
}

Json difference_list(const std::vector<Difference>& all, const char* name_key, const char* here_key,
                     const char* there_key) {
  Json list = Json::array();
  for (const Difference& difference : all) {
    list.push_back({{name_key, difference.name}, {here_key, difference.here}, {there_key, difference.there}});
    if (!difference.message.empty()) list.back()["message"] = difference.message;
  }
  return list;
}

void add_difference_table(pugi::xml_node parent, const char* label, const std::vector<Difference>& all,
                          const char* other_side) {
  if (all.empty()) return;
  pugi::xml_node table = parent.append_child("table");
  const auto add_row = [&](const char* tag, const Words& cells) {
    const pugi::xml_node row = table.append_child("tr");
    for (const std::string& cell : cells) add_element(row, tag, cell);
  };
  add_row("th", {label, "These hosts", other_side});
  for (const Difference& difference : all)
    add_row("td", {difference.name, difference.here + "\n" + difference.message, difference.there});
}

std::string status_of(const Comparison& comparison) {
  const int code = comparison.exit_code();
  return code == 0 ? "pass" : (code == 1 ? "fail" : "error");
}

std::string last_line(const Comparison& comparison) {
  std::size_t hosts = 0;
  for (const HostGroup& group : comparison.groups) hosts += group.hosts.size();
  Words parts;
  const bool whole = comparison.problems.empty() && comparison.missing_host_count == 0;
  if (comparison.nothing_checked) {
    parts.push_back("nothing was checked on " + counted(hosts, "host") + ": no result is a pass or a fail");
  } else if (comparison.groups.size() > 1) {
    parts.push_back(fmt::format("{} of {} hosts set apart", hosts - comparison.groups[0].hosts.size(), hosts));
  } else if (hosts == 1) {
    parts.emplace_back("1 host");
  } else if (hosts > 1) {
    parts.push_back(whole ? fmt::format("all {} hosts agree", hosts)
                          : fmt::format("the {} hosts that were read agree", hosts));
  }
  if (const Words& shared = comparison.shared_failures; !shared.empty())
    parts.push_back(
        fmt::format("{} on every host: {}", counted(shared.size(), "case fails", "cases fail"), first_few(shared, 5)));
  if (comparison.shared_errors != 0 && !comparison.nothing_checked)
    parts.push_back(counted(comparison.shared_errors, "case") + " could not be checked on any host");
  if (comparison.strict && comparison.has_unchecked)
    parts.emplace_back("--strict accepts no case that was not checked");
  if (comparison.has_regressions()) parts.emplace_back("worse than the baseline");
  if (comparison.has_baseline && !comparison.has_regressions() && whole && hosts != 0 && !comparison.nothing_checked)
    parts.emplace_back("no worse than the baseline");
  if (!comparison.problems.empty())
    parts.push_back(counted(comparison.problems.size(), "report") + " could not be read");
  if (comparison.missing_host_count != 0)
    parts.push_back(counted(comparison.missing_host_count, "host") + " did not report");
  return join(parts, "; ");
}

}  // namespace

std::string format_comparison_text(const Comparison& comparison) {
  std::string text;
  for (const HostGroup& group : comparison.groups) {
    const bool usual = &group == comparison.groups.data();
    text += fmt::format("{}  {}  {}\n", usual ? "most" : "ODD", counted(group.hosts.size(), "host"),
                        printable(first_few(group.hosts, usual ? 5 : 50)));
    text += fmt::format("  {}, of which {} failed or could not be checked\n", counted(group.results, "result"),
                        group.failing);
    text += difference_lines("platform", group.facts, "most") + difference_lines("result", group.differences, "most");
    text += difference_lines("new", group.new_failures, "baseline") +
            difference_lines("missing", group.missing, "baseline");
    text += difference_lines("fixed", group.fixed, "baseline") + "\n";
  }
  std::string notices;
  for (std::size_t i = 0; i < std::min(comparison.passed_over.size(), kMaxListed); ++i)
    notices += "skip  " + printable(comparison.passed_over[i]) + "\n";
  if (comparison.passed_over.size() > kMaxListed)
    notices += fmt::format("skip  {} more; --json lists them\n", comparison.passed_over.size() - kMaxListed);
  for (const std::string& remark : comparison.remarks) notices += "note  " + printable(remark) + "\n";
  for (const std::string& problem : comparison.problems) notices += "ERROR  " + printable(problem) + "\n";
  for (const std::string& host : comparison.missing_hosts) notices += "ERROR  " + printable(host) + " did not report\n";
  return text + notices + (notices.empty() ? "" : "\n") + printable(last_line(comparison)) + "\n";
}

std::string format_comparison_html(const Comparison& comparison) {
  const std::string title = "memprobe compare: " + status_of(comparison);
  const HtmlPage page(title);
  const pugi::xml_node body = page.body();
  add_element(body, "h1", title, status_of(comparison));
  add_element(body, "p", last_line(comparison));
  for (const HostGroup& group : comparison.groups) {
    const bool usual = &group == comparison.groups.data();
    add_element(body, "h2", (usual ? "Most: " : "Odd: ") + counted(group.hosts.size(), "host"), usual ? "" : "fail");
    add_element(body, "p", join(group.hosts, ", "));
    add_element(
        body, "p",
        fmt::format("{}, of which {} failed or could not be checked", counted(group.results, "result"), group.failing),
        "faint");
    add_difference_table(body, "Platform", group.facts, "Most");
    add_difference_table(body, "Result", group.differences, "Most");
    add_difference_table(body, "New", group.new_failures, "Baseline");
    add_difference_table(body, "Missing", group.missing, "Baseline");
    add_difference_table(body, "Fixed", group.fixed, "Baseline");
  }
  for (const auto& [heading, lines] : {std::pair{"Failing on every host", &comparison.shared_failures},
                                       {"Could not be read", &comparison.problems},
                                       {"Did not report", &comparison.missing_hosts},
                                       {"Passed over", &comparison.passed_over},
                                       {"Notes", &comparison.remarks}}) {
    if (!lines->empty()) add_element(body, "h2", heading);
    for (const std::string& line : *lines) add_element(body, "p", line);
  }
  return page.text();
}

std::string format_comparison_json(const Comparison& comparison) {
  Json root{{"schema", 1},
            {"status", status_of(comparison)},
            {"groups", Json::array()},
            {"unreadable", comparison.problems},
            {"passed_over", comparison.passed_over},
            {"missing_hosts", comparison.missing_hosts},
            {"missing_host_count", comparison.missing_host_count},
            {"shared_failures", comparison.shared_failures},
            {"nothing_checked", comparison.nothing_checked},
            {"remarks", comparison.remarks}};
  for (const HostGroup& group : comparison.groups) {
    Json& entry =
        root["groups"].emplace_back(Json{{"hosts", group.hosts},
                                         {"results", group.results},
                                         {"failing", group.failing},
                                         {"platform", difference_list(group.facts, "fact", "value", "most")},
                                         {"differences", difference_list(group.differences, "id", "outcome", "most")}});
    if (!comparison.has_baseline) continue;
    entry["new"] = difference_list(group.new_failures, "id", "outcome", "baseline");
    entry["fixed"] = difference_list(group.fixed, "id", "outcome", "baseline");
    entry["missing"] = difference_list(group.missing, "id", "outcome", "baseline");
  }
  return root.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace memprobe

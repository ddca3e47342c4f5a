#include "report/comparison_formats.h"

#include <fmt/format.h>

#include "memprobe/report.h"

namespace memprobe {
namespace {

constexpr std::size_t kMaxListed = 20;

std::string host_list(const Words& hosts, std::size_t most) {
  const auto shown = static_cast<std::ptrdiff_t>(std::min(hosts.size(), most));
  const std::string rest = hosts.size() > most ? fmt::format(" and {} more", hosts.size() - most) : "";
  return printable(join({hosts.begin(), hosts.begin() + shown}, ", ")) + rest;
}

std::string difference_lines(const char* label, const std::vector<Difference>& all, const char* other_side) {
  std::string lines;
  for (std::size_t i = 0; i < std::min(all.size(), kMaxListed); ++i) {
    lines +=
        printable(fmt::format("  {:8} {}: {}; {}: {}", label, all[i].name, all[i].here, other_side, all[i].there)) +
        "\n";
  }
  return all.size() > kMaxListed
             ? lines + fmt::format("  {:8} {} more; --json lists them\n", label, all.size() - kMaxListed)
             : lines;
}

Json difference_list(const std::vector<Difference>& all, const char* name_key, const char* here_key,
                     const char* there_key) {
  Json list = Json::array();
  for (const Difference& difference : all)
    list.push_back({{name_key, difference.name}, {here_key, difference.here}, {there_key, difference.there}});
  return list;
}

}  // namespace

std::string format_comparison_text(const Comparison& comparison) {
  std::string text;
  std::size_t hosts = 0;
  for (const HostGroup& group : comparison.groups) {
    const bool usual = hosts == 0;
    hosts += group.hosts.size();
    text += fmt::format("{}  {}  {}\n", usual ? "most" : "ODD", counted(group.hosts.size(), "host"),
                        host_list(group.hosts, usual ? 5 : 50));
    text += fmt::format("  {}, of which {} failed or could not be checked\n", counted(group.results, "result"),
                        group.failing);
    text += difference_lines("platform", group.facts, "most") + difference_lines("result", group.differences, "most");
    text += difference_lines("new", group.new_failures, "baseline") +
            difference_lines("missing", group.missing, "baseline");
    text += difference_lines("fixed", group.fixed, "baseline") + "\n";
  }
  for (const std::string& problem : comparison.problems) text += "ERROR  " + printable(problem) + "\n";
  Words verdicts;
  if (comparison.groups.size() == 1)
    verdicts.push_back(hosts == 1 ? "1 host" : fmt::format("all {} hosts agree", hosts));
  if (comparison.groups.size() > 1)
    verdicts.push_back(fmt::format("{} of {} hosts set apart", hosts - comparison.groups[0].hosts.size(), hosts));
  if (comparison.has_baseline)
    verdicts.emplace_back(comparison.has_regressions() ? "worse than the baseline" : "no worse than the baseline");
  if (!comparison.problems.empty())
    verdicts.push_back(counted(comparison.problems.size(), "report") + " could not be read");
  return text + (comparison.problems.empty() ? "" : "\n") + join(verdicts, "; ") + "\n";
}

std::string format_comparison_json(const Comparison& comparison) {
  const int code = comparison.exit_code();
  Json root{{"schema", 1},
            {"status", code == 0 ? "pass" : (code == 1 ? "fail" : "error")},
            {"groups", Json::array()},
            {"unreadable", comparison.problems}};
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

#include "supervisor/report/headlines.h"

#include <fmt/format.h>

#include "common/base/names.h"
#include "supervisor/report/peak/peak_lines.h"
#include "supervisor/report/peak/resident_lines.h"
#include "supervisor/report/text.h"

namespace memprobe {
namespace {

constexpr std::size_t kMostHeadlines = 5;
constexpr std::size_t kMostHeadlineBytes = 200;

Words main_figures_of(const Result& result) {
  Words lines{result.summary, result.reason.substr(0, result.reason.find('\n')), describe_card_memory(result)};
  if (!result.findings.empty()) lines.push_back(name_of(result.findings[0].kind) + ": " + result.findings[0].message);
  for (const Peak* peak : result.simulated ? std::vector<const Peak*>() : peaks_of(result))
    lines.push_back(describe_peak(*peak, "peak"));
  std::erase(lines, "");
  return lines;
}

}  // namespace

std::string format_headlines(const Report& report) {
  std::string text;
  std::size_t shown = 0;
  for (const Status status : {Status::fail, Status::error, Status::rejected, Status::pass}) {
    for (const Result& result : report.results) {
      const bool is_of_a_job = result.params.contains("command") || result.heap;
      const bool is_news = status == Status::fail || status == Status::error || is_of_a_job;
      if (result.status != status || !is_news || ++shown > kMostHeadlines) continue;
      text += printable(fmt::format("{}  {}  {}  {}", label_of(status), result.probe, result.device,
                                    abbreviate(result.title, kMostHeadlineBytes / 2))) +
              "\n";
      for (const std::string& line : main_figures_of(result))
        text += "  " + printable(abbreviate(line, kMostHeadlineBytes)) + "\n";
    }
  }
  return text;
}

}  // namespace memprobe

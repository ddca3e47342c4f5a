#include "supervisor/report/summary.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/text.h"
#include "supervisor/report/tally.h"

namespace memprobe {

std::string format_summary(const Report& report) {
  const Tally tally(report);
  Words counts;
  for (const auto& [status, word] : {std::pair{Status::fail, "failed"},
                                     {Status::error, "not checked"},
                                     {Status::pass, "passed"},
                                     {Status::rejected, "rejected"},
                                     {Status::skip, "skipped"}}) {
    if (tally.count(status) != 0) counts.push_back(fmt::format("{} {}", tally.count(status), word));
  }
  if (tally.count(Status::pass) + tally.count(Status::fail) + tally.count(Status::error) == 0)
    counts.emplace_back("nothing passed");
  const auto any_result = [&](auto predicate) {
    return std::any_of(report.results.begin(), report.results.end(), predicate);
  };

  Words context;
  const auto needs_attention = [](const Result& result) {
    return result.status == Status::fail ||
           (result.status == Status::error && result.obstacle != Obstacle::busy_machine);
  };
  // deploy/slurm/health-check looks for these words.
  if (tally.count(Status::error) != 0 && !any_result(needs_attention))
    context.emplace_back("only because the machine was busy");
  if (report.partial) context.emplace_back("still running");
  if (tally.unchecked_under_strict() != 0) context.emplace_back("--strict accepts no skipped or rejected case");
  if (tally.cases() != report.results.size()) context.push_back(fmt::format("folded from {} cases", tally.cases()));
  if (!report.platform.rank.empty())
    context.push_back(fmt::format("rank {} on {}", report.platform.rank, report.platform.host));
  if (!report.platform.torches.empty()) context.push_back("torch " + join(report.platform.torches, ", "));
  const auto add_once = [](Words& words, const std::string& word) {
    if (!word.empty() && std::count(words.begin(), words.end(), word) == 0) words.push_back(word);
  };
  for (const GpuInfo& gpu : report.platform.gpus) add_once(context, gpu.name);
  Words mallocs;
  for (const Result& result : report.results) {
    add_once(context, result.detector_summary);
    if (!result.planted) add_once(mallocs, result.malloc);
  }
  if (!mallocs.empty()) context.push_back("malloc from " + join(mallocs, " and "));
  if (!report.platform.preload.empty()) context.push_back("LD_PRELOAD=" + report.platform.preload);
  const double seconds = report.duration_seconds;  // JSON Lines do not keep it
  return printable(join(counts, ", ") +
                   (seconds > 0 ? fmt::format(" in {:.{}f} s", seconds, seconds < 0.1 ? 3 : 1) : "") +
                   (context.empty() ? "" : " (" + join(context, ", ") + ")"));
}

}  // namespace memprobe

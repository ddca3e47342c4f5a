#include "supervisor/verdict/growth/saved_history.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace memprobe {
namespace {

auto figures_of(auto& span) {
  return std::tie(span.seconds, span.least_live_bytes, span.most_live_bytes, span.resident_bytes, span.allocated_bytes,
                  span.work_since, span.untouched_bytes, span.unaccounted_bytes, span.tensors_so_far,
                  span.tensors_per_step);
}

}  // namespace

/// A site's levels are written as the spans in which they change, each with the change.
std::string format_history(const SavedHistory& saved) {
  constexpr std::int64_t kLeastSavedBytes = 4 * kSampleBytes;
  nlohmann::json whole{{"span_progress", saved.history.span_progress}};
  for (const MemorySpan& span : saved.history.spans) whole["spans"].push_back(figures_of(span));
  for (const auto& [id, site] : saved.history.sites) {
    const Levels& levels = site.least_bytes;
    if (levels.empty() || std::ranges::max(levels) - std::ranges::min(levels) < kLeastSavedBytes) continue;
    std::vector<std::pair<std::size_t, std::int64_t>> changes;
    for (std::size_t i = 0; i < levels.size(); ++i) {
      if (const std::int64_t change = levels[i] - (i == 0 ? 0 : levels[i - 1])) changes.emplace_back(i, change);
    }
    whole["sites"].push_back(
        {id, site.kind, site.python_stack, saved.lines.contains(id) ? saved.lines.at(id) : "", changes});
  }
  return whole.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

SavedHistory parse_history(std::string_view text) {
  const auto whole = nlohmann::json::parse(text);
  SavedHistory saved{{.span_progress = whole.at("span_progress")}};
  for (const auto& figures : whole.at("spans")) {
    std::size_t position = 0;
    std::apply([&](auto&... figure) { (figures.at(position++).get_to(figure), ...); },
               figures_of(saved.history.spans.emplace_back()));
  }
  for (const auto& entry : whole.value("sites", nlohmann::json::array())) {
    SiteHistory& site = saved.history.sites[entry.at(0)] = {.kind = entry.at(1), .python_stack = entry.at(2)};
    saved.lines[entry.at(0)] = entry.at(3);
    site.least_bytes.resize(saved.history.spans.size());
    for (const auto& change : entry.at(4)) {
      for (std::size_t i = change.at(0); i < site.least_bytes.size(); ++i)
        site.least_bytes[i] += change.at(1).get<std::int64_t>();
    }
  }
  return saved;
}

}  // namespace memprobe

#include "supervisor/probes/run/growth_words.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "common/base/numbers.h"
#include "supervisor/verdict/frames.h"

namespace memprobe {
namespace {

void add_once(Words& notes, const std::string& note) {
  if (std::ranges::count(notes, note) == 0) notes.push_back(note);
}

std::int64_t bytes_of(const std::vector<SiteShare>& sites) {
  std::int64_t bytes = 0;
  for (const SiteShare& site : sites) bytes += site.bytes;
  return bytes;
}

void add_notes_on_holders(const ProcessMemory& process, const std::string& whose, Words& notes) {
  if (process.freed)
    add_once(notes, fmt::format("{}live memory grew by {}, and the program has freed that since", whose,
                                describe_rise(*process.freed)));
  if (!process.made_afresh.empty())
    add_once(notes, fmt::format("{}the program made ever larger blocks, each afresh and in place of the last, as with "
                                "batches that are sorted by length{}",
                                whose, name_growth_sites(growth_sites_among(process.made_afresh))));
  const std::vector<GrowthSite> late = growth_sites_among(process.kept_late);
  if (process.trend.late && std::ranges::none_of(late, keeps_graphs))
    add_once(notes, fmt::format("{}the work at the end of the run kept {}, and was still rising{}", whose,
                                describe_rise(*process.trend.late), name_growth_sites(late)));
  const std::vector<GrowthSite> garbage = growth_sites_among(process.garbage);
  const auto is_leak = [](const GrowthSite& one) { return one.holder && one.holder->kind == HoldingKind::cycle; };
  if (garbage.empty() || !garbage[0].holder || garbage[0].holder->is_by_pack_hook ||
      (process.trend.live && std::ranges::any_of(growth_sites_among(process.growing), is_leak)))
    return;
  add_once(notes, fmt::format("{}at least {} of garbage piled up until Python's collector ran. It was in {}, "
                              "so break that, as with a weakref, or call gc.collect() once it is dropped",
                              whose, roughly_size(bytes_of(process.garbage)), describe_holder(*garbage[0].holder)));
}

}  // namespace

double rate_of(const Rise& rise) { return static_cast<double>(rise.bytes) / std::max(rise.seconds, 1e-6); }

std::string describe_rise(const Rise& rise) {
  const std::string by_step =
      rise.steps > 0 ? roughly_size(static_cast<double>(rise.bytes) / rise.steps) + " a step, " : "";
  return fmt::format("{} in {:.3g} s ({}{} a second)", roughly_size(rise.bytes), rise.seconds, by_step,
                     roughly_size(rate_of(rise)));
}

std::string name_growth_sites(const std::vector<GrowthSite>& groups) {
  Words names;
  std::set<std::pair<Held, std::string>> named;
  for (const GrowthSite& group : groups) {
    const std::string line = users_line(group.site.python_stack);
    if (named.emplace(group.held, line).second)
      names.push_back(describe_growth_site(group) + (line.empty() ? "" : " from " + line.substr(line.rfind('/') + 1)) +
                      (group.holder && !group.holder->container.empty() ? " in " + group.holder->path : ""));
  }
  return names.empty() ? "" : ": " + first_few(names, kMaxNamedInNote);
}

std::optional<Rise> rise_in_pool(const ProcessMemory& process) {
  const std::vector<GrowthSite> groups = growth_sites_among(process.filling);
  return !groups.empty() && groups[0].held == Held::pool ? process.trend.resident : std::nullopt;
}

bool keeps_graphs(const GrowthSite& group) {
  return group.held == Held::graph || (group.holder && group.holder->kind == HoldingKind::graph);
}

void add_memory_notes(const ProcessMemory& process, std::int64_t tolerance_bytes, Words& notes) {
  const MemoryTrend& trend = process.trend;
  const std::string whose = process.rank.empty() ? "" : "in rank " + process.rank + ", ";
  if (trend.live && trend.live->bytes >= kLeastNotedRiseBytes && trend.live->bytes <= tolerance_bytes) {
    add_once(notes, fmt::format("{}{} memory grew steadily by {}, within the --tolerance of {}{}", whose,
                                process.on_gpu ? "device" : "live", describe_rise(*trend.live),
                                describe_size(static_cast<std::uint64_t>(tolerance_bytes)),
                                name_growth_sites(growth_sites_among(process.growing))));
  }
  add_notes_on_holders(process, whose, notes);
  for (const BoundedCache& cache : process.bounded_caches) {
    const std::int64_t full_bytes = cache.touched_bytes / cache.entries * cache.capacity;
    if (full_bytes <= tolerance_bytes) continue;
    add_once(notes,
             fmt::format("{}{} had about {} of the {} entries that {} allows, and takes about {} when full", whose,
                         cache.name, cache.entries, cache.capacity, cache.setting, roughly_size(full_bytes)));
  }
  if (!process.cached.empty()) {
    add_once(notes,
             fmt::format("{}{} built up and then levelled off, as a cache does{}", whose,
                         roughly_size(total_of(trend.cached)), name_growth_sites(growth_sites_among(process.cached))));
  }
  if (trend.resident && !trend.fragmented && !rise_in_pool(process)) {
    const std::vector<GrowthSite> filled = growth_sites_among(process.filling);
    const std::string line = filled.empty() ? "" : users_line(filled[0].site.python_stack);
    add_once(notes, fmt::format("{}resident memory grew by {} more than live memory did, {}", whose,
                                describe_rise(*trend.resident),
                                filled.empty() ? "as malloc leaves gaps between the blocks that are kept"
                                               : "as the program fills a block that it had allocated" +
                                                     (line.empty() ? "" : " at " + line)));
  }
}

}  // namespace memprobe

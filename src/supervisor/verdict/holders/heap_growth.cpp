#include "supervisor/verdict/holders/heap_growth.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <span>

#include "supervisor/verdict/holders/heap_rows.h"

namespace memprobe {
namespace {

/// From this many looks on, a series may fall now and then.
constexpr std::size_t kLooksForNoise = 9;
/// Each third of a watch must see at least this share of the mean rate.
constexpr double kLeastShareOfRate = 0.25;
/// A step of less than this share of the mean step is neither a rise nor a fall.
constexpr double kShareOfLevelStep = 0.1;

/// A holder that is absent from more than one of this many looks comes and goes.
constexpr std::ptrdiff_t kLooksPerGap = 4;

struct SizeAt {
  double seconds = 0;
  std::int64_t bytes = 0;
  double late_seconds = 0;  ///< a look that was held up may have read its size this much later
};

using SizeSeries = std::vector<SizeAt>;

SizeSeries times_of(const std::vector<TimedHeap>& looks) {
  std::vector<double> durations;
  durations.reserve(looks.size());
  for (const TimedHeap& look : looks) durations.push_back(look.duration_seconds);
  std::ranges::sort(durations);
  SizeSeries series;
  for (const TimedHeap& look : looks)
    series.push_back({look.seconds, 0, std::max(look.duration_seconds - 2 * durations[durations.size() / 2], 0.0)});
  return series;
}

double rate_between(const SizeAt& from, const SizeAt& to) {
  return static_cast<double>(to.bytes - from.bytes) / std::max(to.seconds - from.seconds, 1e-6);
}

double mean_rate_of(std::span<const SizeAt> series) {
  return rate_between(series[0], {series.back().seconds + series.back().late_seconds, series.back().bytes});
}

/// Whether it rises from one to the other at that share of the rate, over the time that surely lay between them.
bool keeps_pace(const SizeAt& from, const SizeAt& to, double share, double rate) {
  return to.bytes > from.bytes && rate_between({from.seconds + from.late_seconds, from.bytes}, to) >= share * rate;
}

double level_step_of(const SizeSeries& series) {
  return kShareOfLevelStep * static_cast<double>(series.back().bytes - series[0].bytes) /
         static_cast<double>(series.size());
}

bool never_falls(const SizeSeries& series) {
  return std::ranges::adjacent_find(series, [&](const SizeAt& one, const SizeAt& next) {
           return static_cast<double>(one.bytes - next.bytes) > level_step_of(series);
         }) == series.end();
}

/// Requests may come in bursts, so a pause at the end counts only if it is the longest.
bool has_stopped(const SizeSeries& series) {
  std::size_t longest = series.size() >= kLooksForNoise ? 1 : 0;
  std::size_t pause = 0;
  for (std::size_t i = 1; i < series.size(); ++i) {
    const bool rises = keeps_pace(series[i - 1], series[i], kShareOfLevelStep, mean_rate_of(series));
    longest = rises ? std::max(longest, pause) : longest;
    pause = rises ? 0 : pause + 1;
  }
  return pause > longest;
}

bool rises_between_all(std::span<const SizeAt> marks) {
  const double rate = mean_rate_of(marks);
  return rate > 0 && std::ranges::adjacent_find(marks, [&](const SizeAt& one, const SizeAt& next) {
                       return !keeps_pace(one, next, kLeastShareOfRate, rate);
                     }) == marks.end();
}

/// Each third lies wholly above the one before. Their middle values give the rate.
std::optional<SteadyRise> rise_through_noise(const SizeSeries& series) {
  std::vector<SizeAt> middles;
  std::int64_t highest = INT64_MIN;
  for (std::size_t third = 0; third < 3; ++third) {
    SizeSeries part(series.begin() + std::ssize(series) * static_cast<std::ptrdiff_t>(third) / 3,
                    series.begin() + std::ssize(series) * static_cast<std::ptrdiff_t>(third + 1) / 3);
    const double seconds = part[part.size() / 2].seconds;
    std::ranges::sort(part, {}, &SizeAt::bytes);
    if (part[0].bytes <= std::exchange(highest, part.back().bytes)) return std::nullopt;
    middles.push_back({seconds, part[part.size() / 2].bytes});
  }
  const double seconds = series.back().seconds - series[0].seconds;
  if (!rises_between_all(middles)) return std::nullopt;
  return SteadyRise{static_cast<std::int64_t>(rate_between(middles[0], middles.back()) * seconds), seconds};
}

SteadyRise whole_rise_of(const SizeSeries& series) {
  return {series.back().bytes - series[0].bytes, series.back().seconds - series[0].seconds};
}

std::optional<SteadyRise> steady_rise_of(const SizeSeries& series) {
  if (series.size() < kLeastWatchLooks) return std::nullopt;
  if (!never_falls(series)) return series.size() >= kLooksForNoise ? rise_through_noise(series) : std::nullopt;
  const std::size_t last = series.size() - 1;
  const std::array marks{series[0], series[(last + 1) / 3], series[(2 * last + 1) / 3], series[last]};
  return rises_between_all(marks) && !has_stopped(series) ? std::optional(whole_rise_of(series)) : std::nullopt;
}

/// The rows of one holder on one device, for each look.
using HolderRows = std::vector<std::vector<HeapHolder>>;

/// A container is the same if it has the same path or the same address.
std::vector<HolderRows> rows_by_holder(const std::vector<TimedHeap>& looks) {
  std::map<std::string, std::string> aliases;
  std::map<std::uint64_t, std::string> names;
  const auto first_name = [&](std::string name) {
    while (aliases.contains(name)) name = aliases.at(name);
    return name;
  };
  for (const TimedHeap& look : looks) {
    for (const HeapHolder& row : look.heap.holders) {
      if (row.address == 0) continue;
      const std::string first = first_name(names.try_emplace(row.address, row.holder.container).first->second);
      if (first != first_name(row.holder.container)) aliases[first_name(row.holder.container)] = first;
    }
  }
  std::map<std::pair<std::string, std::string>, std::size_t> positions;
  std::vector<HolderRows> all;
  for (std::size_t look = 0; look < looks.size(); ++look) {
    for (const HeapHolder& row : looks[look].heap.holders) {
      const auto [position, is_new] = positions.try_emplace({first_name(row.holder.container), row.device}, all.size());
      (is_new ? all.emplace_back(looks.size()) : all[position->second])[look].push_back(row);
    }
  }
  return all;
}

HeapHolder row_that_grew_most(const HolderRows& rows) {
  std::vector<HeapHolder> last = rows.back();
  add_changes(rows[0], last);
  return std::ranges::max(last, {}, &HeapHolder::change_bytes);
}

HeldAmount sum_of(const std::vector<HeapHolder>& rows) {
  HeldAmount sum;
  for (const HeapHolder& row : rows) sum.add(row.amount);
  return sum;
}

/// A look misses an object that is replaced just as it is read. So a lone gap is bridged.
SizeSeries series_of(const HolderRows& rows, const std::vector<TimedHeap>& looks) {
  SizeSeries series = times_of(looks);
  for (std::size_t look = 0; look < looks.size(); ++look) series[look].bytes = sum_of(rows[look]).live_bytes();
  if (std::count_if(rows.begin() + 1, rows.end(), [](const auto& own) { return own.empty(); }) * kLooksPerGap >
      std::ssize(rows))
    return series;
  for (std::size_t look = 1; look + 1 < looks.size(); ++look) {
    if (rows[look].empty() && !rows[look - 1].empty() && !rows[look + 1].empty())
      series[look].bytes = std::midpoint(series[look - 1].bytes, series[look + 1].bytes);
  }
  return series;
}

/// What is too small or too short-lived to be followed, as when each step adds a module under a new name.
std::optional<HolderGrowth> growth_of_many(const std::vector<TimedHeap>& looks, const std::vector<HolderRows>& all) {
  SizeSeries series = times_of(looks);
  for (const HolderRows& rows : all) {
    const HeapHolder& row = std::ranges::find_if_not(rows, &std::vector<HeapHolder>::empty)->front();
    const SizeSeries own = series_of(rows, looks);
    const bool came_and_stayed = rows[0].empty() && !rows.back().empty() && !steady_rise_of(own) && never_falls(own);
    if (row.device != "cpu" || row.holder.is_of_library_call ||
        !(row.sort == HolderSort::small_ones || came_and_stayed))
      continue;
    for (std::size_t look = 0; look < looks.size(); ++look) series[look].bytes += own[look].bytes;
  }
  const std::optional<SteadyRise> rise = steady_rise_of(series);
  if (!rise) return std::nullopt;
  constexpr const char* kMany = "imports, and many small holders";
  return HolderGrowth{{.holder = {.path = kMany, .container = kMany}, .sort = HolderSort::small_ones}, *rise};
}

GrowthCause cause_of(const HeapHolder& row, const HolderRows& rows, std::int64_t resident_bytes) {
  const HeldAmount now = sum_of(rows.back());
  const bool has_larger_blocks = row.content != Content::objects && now.count <= sum_of(rows[0]).count;
  if (row.sort == HolderSort::running_code || (row.holder.is_of_library_call && has_larger_blocks))
    return GrowthCause::in_a_call;
  if (row.most_entries == 0) return GrowthCause::leak;
  const double full_bytes =
      static_cast<double>(now.bytes) * static_cast<double>(row.most_entries) / std::max(row.holder.entries, 1U);
  return full_bytes <= static_cast<double>(now.bytes + resident_bytes) ? GrowthCause::bounded : GrowthCause::leak;
}

}  // namespace

std::vector<HolderGrowth> growing_holders(const std::vector<TimedHeap>& looks) {
  std::vector<HolderGrowth> growing;
  const std::vector<HolderRows> all = rows_by_holder(looks);
  if (std::optional<HolderGrowth> many = growth_of_many(looks, all)) growing.push_back(*std::move(many));
  for (const HolderRows& rows : all) {
    const SizeSeries series = series_of(rows, looks);
    if (rows.back().empty() || rows.back()[0].sort == HolderSort::small_ones) continue;
    if (const std::optional<SteadyRise> rise = steady_rise_of(series)) {
      const HeapHolder row = row_that_grew_most(rows);
      growing.push_back({row, *rise, cause_of(row, rows, looks.back().heap.account.resident_bytes)});
    } else if (whole_rise_of(series).bytes > 0 && never_falls(series) && has_stopped(series)) {
      growing.push_back({row_that_grew_most(rows), whole_rise_of(series), GrowthCause::levelled});
    }
  }
  std::ranges::stable_sort(growing, std::greater(), [](const HolderGrowth& one) { return one.rise.bytes; });
  return growing;
}

std::optional<SteadyRise> unexplained_growth(const std::vector<TimedHeap>& looks) {
  SizeSeries series = times_of(looks);
  for (std::size_t look = 0; look < looks.size(); ++look) {
    const Heap& heap = looks[look].heap;
    series[look].bytes = heap.account.unexplained_bytes + heap.account.allocator_bytes;
    // The collector stops tracking a tuple of plain values, and no walk finds it then.
    for (const HeapHolder& row : heap.holders)
      series[look].bytes += row.holder.container.starts_with("<tuple>") ? row.amount.bytes : 0;
  }
  return steady_rise_of(series);
}

}  // namespace memprobe

#include "supervisor/verdict/holders/holders.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <span>

#include "common/base/text.h"

namespace memprobe {
namespace {

/// One key is named if it has this share of what its container holds.
constexpr double kShareOfNamedKey = 0.9;
/// Where this many entries all lead to the same blocks, the number of the first says nothing.
constexpr std::uint32_t kManyEntries = 16;
/// A part of a site is always being worked on, so native code is the holder only if it has most of it.
constexpr double kLeastShareOfHolder = 0.25;
constexpr std::size_t kMostRepeatedSteps = 3;
constexpr std::size_t kMostPathLength = 160;

struct WeightedPath {
  const HolderPath* steps;
  const Holding* holding;
  double bytes;
};

using WeightedPaths = std::vector<WeightedPath>;

double bytes_along(const WeightedPaths& paths) {
  double bytes = 0;
  for (const WeightedPath& path : paths) bytes += path.bytes;
  return bytes;
}

template <typename Key>
WeightedPaths heaviest_by(const WeightedPaths& paths, Key key_of) {
  std::map<decltype(key_of(paths[0])), WeightedPaths> groups;
  for (const WeightedPath& path : paths) groups[key_of(path)].push_back(path);
  return std::ranges::max_element(groups, {}, [](const auto& group) { return bytes_along(group.second); })->second;
}

/// A tensor or an array that no Python object leads to is as good as its block.
bool is_only_its_object(const HolderPath& path, HoldingKind kind) {
  return path.empty() || (path[0].kind == StepKind::nameless && kind != HoldingKind::cycle &&
                          (path.size() == 1 || path[1].text == "grad_fn" || path[1].text == "grad") &&
                          !matches_any("list tuple dict set deque", path[0].text));
}

/// nn.Module keeps its attributes in these.
bool is_module_table(const PathStep& step) {
  return step.kind == StepKind::attribute &&
         (step.text == "_modules" || step.text == "_parameters" || step.text == "_buffers");
}

std::string typed_step(const PathStep& step, bool is_first, bool is_in_module) {
  if (step.kind == StepKind::name) return step.text;
  if (step.kind == StepKind::nameless) return (is_first ? "<" : ".<") + step.text + ">";
  if (step.kind == StepKind::attribute) return "." + step.text;
  if (step.kind == StepKind::cache) return "the lru_cache of " + step.text;
  if (step.kind == StepKind::pack_hook) return "a graph that holds itself through the pack hook " + step.text;
  if (step.kind == StepKind::remark) return ", " + step.text;
  const std::string key(unquoted(step.text));
  if (!is_in_module || key.empty() || key == kAnyKey) return "[" + step.text + "]";
  return std::isdigit(static_cast<unsigned char>(key[0])) != 0 ? "[" + key + "]" : "." + key;
}

std::string typed(std::span<const PathStep> steps) {
  std::string text;
  std::size_t repeats = 0;
  for (std::size_t i = 0; i < steps.size(); ++i) {
    repeats = i != 0 && steps[i].text != kAnyKey && steps[i].text == steps[i - 1].text ? repeats + 1 : 0;
    if (is_module_table(steps[i]) && i + 1 != steps.size()) continue;
    if (repeats < kMostRepeatedSteps) text += typed_step(steps[i], i == 0, i != 0 && is_module_table(steps[i - 1]));
    if (repeats == kMostRepeatedSteps) text += "...";
  }
  return abbreviate(text, kMostPathLength);
}

/// "Any of its modules" says no more than the module.
void end_at_module(HolderPath& steps) {
  if (steps.size() > 2 && steps.back().text == kAnyKey && is_module_table(steps[steps.size() - 2])) steps.pop_back();
  if (!steps.empty() && is_module_table(steps.back())) steps.pop_back();
}

/// Nobody needs to know which tensor is the largest in any layer of any layer.
void end_at_like_layers(HolderPath& steps) {
  int many = 0;
  for (std::size_t i = 1; i < steps.size(); ++i) {
    if (steps[i].text == kAnyKey && is_module_table(steps[i - 1]) && ++many == 2) return steps.resize(i - 1);
  }
}

PathStep step_at(const WeightedPath& path, std::size_t depth) {
  return depth < path.steps->size() ? (*path.steps)[depth] : PathStep();
}

/// The key that most bytes lie under, to which the paths are then narrowed; or else any key.
PathStep take_key(WeightedPaths& paths, std::size_t depth) {
  const WeightedPaths same_key = heaviest_by(paths, [&](const WeightedPath& one) { return step_at(one, depth).text; });
  const PathStep key = step_at(same_key[0], depth);
  const bool is_any_of_many =
      key.kind == StepKind::item && key.entries >= kManyEntries && !key.text.starts_with('\'') && same_key.size() > 1;
  const bool is_one = !is_any_of_many && bytes_along(same_key) >= kShareOfNamedKey * bytes_along(paths);
  if (is_one) paths = same_key;
  PathStep step = step_at(paths[0], depth);
  if (!is_one) step.text = kAnyKey;
  return step;
}

/// From the start, it takes the step that most bytes take. The entries of a container count as one step. Those of the
/// paths that lead into the holder's container are taken out. It takes no step that fewer than `least_bytes` take.
Holder take_heaviest(WeightedPaths& all, double least_bytes = 0, bool ends_at_entries = false) {
  HolderPath steps;
  WeightedPaths paths = all;
  WeightedPaths in_container;
  std::size_t container_steps = 0;
  std::uint32_t cache_entries = 0;
  Holder holder;
  for (std::size_t depth = 0;; ++depth) {
    const auto step_of = [&](const WeightedPath& one) { return step_at(one, depth); };
    WeightedPaths further = heaviest_by(paths, [&](const WeightedPath& one) {
      return std::pair(step_of(one).kind, step_of(one).kind == StepKind::item ? "" : step_of(one).text);
    });
    if (bytes_along(further) < least_bytes) break;
    paths = std::move(further);
    if (depth >= paths[0].steps->size()) break;
    const PathStep& step = steps.emplace_back(take_key(paths, depth));
    const bool is_container =
        step.kind == StepKind::item && step.text == kAnyKey && (step.entries > holder.entries || holder.entries == 0);
    if (is_container) holder.entries = std::max(step.entries, 1U);
    if (step.kind == StepKind::cache) cache_entries = step.entries;
    if (is_container || (holder.entries == 0 && step.text != "grad_fn" && step.kind != StepKind::remark)) {
      container_steps = is_container ? depth : depth + 1;
      in_container = paths;
    }
    if (ends_at_entries && step.text == kAnyKey) break;
  }
  paths = heaviest_by(paths, [](const WeightedPath& one) { return one.holding->kind; });
  const Holding& largest = *std::ranges::max(paths, {}, &WeightedPath::bytes).holding;
  holder.kind = largest.kind;
  holder.used_share =
      static_cast<double>(largest.used_bytes) / static_cast<double>(std::max<std::int64_t>(largest.bytes, 1));
  holder.is_of_library_call = !steps.empty() && steps[0].is_of_library_call;
  holder.container = typed(std::span(steps).first(container_steps));
  holder.is_by_pack_hook = !steps.empty() && steps[0].kind == StepKind::pack_hook;
  holder.entries = std::max(holder.entries, cache_entries);
  end_at_like_layers(steps);
  if (least_bytes != 0) end_at_module(steps);
  holder.path = typed(steps);
  if (holder.entries == 1 || holder.kind == HoldingKind::cycle) holder.entries = 0;
  std::erase_if(all, [&](const WeightedPath& one) {
    return std::ranges::count(in_container, one.steps, &WeightedPath::steps) != 0;
  });
  return holder;
}

struct Weighed {
  WeightedPaths paths;
  double native_bytes = 0;
  double all_bytes = 0;
};

Weighed weighed(const Holdings& holdings) {
  Weighed all;
  for (const Holding& holding : holdings) {
    const auto bytes = static_cast<double>(holding.bytes);
    all.all_bytes += bytes;
    all.native_bytes += holding.kind == HoldingKind::native ? bytes : 0;
    for (const HolderPath& path : holding.paths) {
      const double part = bytes / static_cast<double>(holding.paths.size());
      is_only_its_object(path, holding.kind) ? void(all.native_bytes += part)
                                             : all.paths.push_back({&path, &holding, part});
    }
  }
  return all;
}

bool is_alike(const SiteHoldings& one, const SiteHoldings& other) {
  const auto amounts = [](const Holding& held) {
    return std::tuple(held.kind, held.bytes, held.variable,
                      held.paths.empty() || held.paths[0].empty() ? "" : held.paths[0][0].text);
  };
  return one.bytes == other.bytes && one.is_settled == other.is_settled &&
         std::ranges::equal(one.holdings, other.holdings, {}, amounts, amounts);
}

}  // namespace

SiteHoldings SiteHoldings::in_role(Role role) const {
  SiteHoldings part{0, is_settled};
  for (const Holding& holding : holdings)
    part.bytes += holding.role == role ? part.holdings.emplace_back(holding).bytes : 0;
  return part.holdings.empty() ? *this : part;
}

Holdings SiteHoldings::scaled_to(std::int64_t site_bytes) const {
  const double scale = static_cast<double>(site_bytes) / static_cast<double>(std::max<std::int64_t>(bytes, 1));
  Holdings scaled = holdings;
  for (Holding& holding : scaled) {
    for (std::int64_t* part : {&holding.bytes, &holding.used_bytes})
      *part = static_cast<std::int64_t>(scale * static_cast<double>(*part));
  }
  return scaled;
}

/// Only a site's last few findings can be those of a report, so the others keep just the start of one path.
void HoldingHistory::add(std::uint32_t pause, const HoldingsBySite& sites) {
  constexpr std::size_t kKeptWhole = 3;
  for (const auto& [site, found] : sites) {
    auto& history = by_site_[site];
    if (history.empty() || !is_alike(history.back().second, found)) history.emplace_back(pause, SiteHoldings());
    history.back().second = found;
    if (history.size() <= kKeptWhole) continue;
    for (Holding& old : history[history.size() - kKeptWhole - 1].second.holdings) {
      if (!old.paths.empty() && !old.paths[0].empty()) old.paths = std::vector<HolderPath>{{old.paths[0][0]}};
    }
  }
}

const SiteHoldings* HoldingHistory::of(std::uint32_t site, std::uint32_t pauses) const {
  const auto history = by_site_.find(site);
  if (history == by_site_.end()) return nullptr;
  const SiteHoldings* best = nullptr;
  for (const auto& [number, found] : history->second) {
    if (found.is_settled && (number <= pauses || best == nullptr)) best = &found;
  }
  return best != nullptr ? best : &history->second.back().second;
}

bool HoldingHistory::has_settled(std::uint32_t site) const { return of(site) != nullptr && of(site)->is_settled; }

std::set<std::uint32_t> HoldingHistory::variables() const {
  std::set<std::uint32_t> numbers;
  for (const auto& [site, history] : by_site_) {
    for (const auto& [pause, found] : history) {
      for (const Holding& holding : found.holdings) numbers.insert(holding.variable);
    }
  }
  numbers.erase(0);
  return numbers;
}

std::optional<Holder> holder_of(const Holdings& holdings) {
  auto [paths, native_bytes, all_bytes] = weighed(holdings);
  if (native_bytes > (1 - kLeastShareOfHolder) * all_bytes) return Holder{HoldingKind::native, "native code"};
  if (paths.empty()) return std::nullopt;
  Holder holder = take_heaviest(paths);
  if (!paths.empty()) {
    const double rest_bytes = bytes_along(paths);
    const Holder second = take_heaviest(paths);
    if (rest_bytes - bytes_along(paths) >= kLeastShareOfHolder * all_bytes) holder.other_path = second.path;
  }
  return holder;
}

std::optional<Holder> holder_of_all(const Holdings& holdings, std::int64_t bytes) {
  const double least_bytes = (1 - kLeastShareOfHolder) * static_cast<double>(bytes);
  auto [paths, native_bytes, all_bytes] = weighed(holdings);
  if (native_bytes > least_bytes) return Holder{HoldingKind::native, "native code"};
  const double held_bytes = bytes_along(paths);
  if (paths.empty() || held_bytes < least_bytes) return std::nullopt;
  WeightedPaths rest = paths;
  Holder holder = take_heaviest(rest);
  if (held_bytes - bytes_along(rest) >= least_bytes) return holder;
  if (Holder common = take_heaviest(paths, least_bytes); !common.path.empty()) return common;
  holder.other_path = take_heaviest(rest).path;
  return held_bytes - bytes_along(rest) >= least_bytes ? std::optional(holder) : std::nullopt;
}

Holder common_holder(const Holdings& holdings, bool ends_at_entries) {
  constexpr double kLeastCommonShare = 0.85;
  WeightedPaths paths = weighed(holdings).paths;
  return paths.empty() ? Holder() : take_heaviest(paths, kLeastCommonShare * bytes_along(paths), ends_at_entries);
}

std::string typed_path(const HolderPath& path) { return typed(path); }

std::string start_of_container(const HolderPath& path) {
  return typed({path.begin(), std::ranges::find(path, std::string_view(kAnyKey), &PathStep::text)});
}

std::string describe_holder(const Holder& holder) {
  const bool says_so = holder.is_by_pack_hook || holder.path.starts_with("the closure ");
  return (holder.kind == HoldingKind::cycle && !says_so ? "the cycle " : "") + holder.path;
}

std::string advice_for(const Holder& holder) {
  if (holder.container == "Out")
    return "IPython keeps the value of each cell. End the cell with a semicolon, or run %reset -f out";
  if (holder.is_by_pack_hook)
    return "the hook returns the tensor that it is given, which refers to the graph that saves it. Without a backward "
           "pass nothing frees that, not even gc.collect(). Return tensor.detach() instead";
  switch (holder.kind) {
    case HoldingKind::cycle:
      return "this is garbage in a cycle, which waits for Python's collector. Break the cycle, as with a weakref, or "
             "call gc.collect()";
    case HoldingKind::traceback:
      if (holder.path.starts_with("sys.last_"))
        return "the last error keeps the variables of the frames in its traceback. Replace it, as by running 1/0, and "
               "then call gc.collect()";
      return "a stored exception keeps the variables of the frames in its traceback. Store its text instead";
    case HoldingKind::graph:
      return "a tensor that requires grad outlives its step, and keeps that step's graph. Keep its .detach() or "
             ".item() instead";
    case HoldingKind::view:
      return fmt::format(
          "they are kept as views that use {:.2g}% of their storage. Keep a .clone() instead, or an array's .copy()",
          100 * holder.used_share);
    case HoldingKind::native: return "no Python object leads to them, so native code holds them";
    case HoldingKind::plain: break;
  }
  return "";
}

std::vector<HolderShare> by_holder(const Holdings& holdings) {
  constexpr double kLeastShare = 0.05;
  auto [rest, native_bytes, all_bytes] = weighed(holdings);
  std::vector<HolderShare> parts;
  while (native_bytes <= (1 - kLeastShareOfHolder) * all_bytes && !rest.empty()) {
    const WeightedPaths before = rest;
    take_heaviest(rest);
    HolderShare part;
    for (const WeightedPath& one : before) {
      if (std::ranges::count(rest, one.steps, &WeightedPath::steps) != 0) continue;
      Holding& own = part.holdings.emplace_back(*one.holding);
      own.used_bytes /= std::ssize(own.paths);
      own.bytes /= std::ssize(own.paths);
      own.paths = {*one.steps};
      part.share += one.bytes / all_bytes;
    }
    if (part.share < kLeastShare) break;
    parts.push_back(std::move(part));
  }
  if (parts.size() < 2) return {{1, holdings}};
  double listed = 0;
  for (const HolderShare& part : parts) listed += part.share;
  for (HolderShare& part : parts) part.share /= listed;
  return parts;
}

}  // namespace memprobe

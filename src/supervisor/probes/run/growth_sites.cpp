#include "supervisor/probes/run/growth_sites.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>
#include <span>
#include <tuple>

#include "supervisor/verdict/frames.h"

namespace memprobe {
namespace {

constexpr double kLeastShare = 0.05;

bool is_onednn_frame(const Frame& frame) {
  return matches_any("dnnl* ideep::* mkldnn_*", frame.function) || frame.module.starts_with("libdnnl");
}

Held held_by(const SiteShare& site) {
  if (site.kind == BlockKind::tensor || site.kind == BlockKind::unfilled_tensor) return Held::tensors;
  if (site.kind == BlockKind::device_tensor) return Held::device_tensors;
  const Frame* frame = allocating_frame(site.stack);
  if (frame != nullptr && is_interpreter_frame(*frame)) return Held::python_objects;
  if (site.kind == BlockKind::mapping)
    return site.bytes < site.block_bytes && site.block_bytes > kMostPieceBytes ? Held::pool : Held::mappings;
  if (frame == nullptr) return Held::blocks;
  if (is_numpy_frame(*frame)) return Held::arrays;
  if (site.kind == BlockKind::unfilled) return is_users_native_frame(*frame) ? Held::pool : Held::blocks;
  // These allocate a node of the graph themselves, and all else through other functions.
  const auto caller =
      std::ranges::find_if(site.stack, [](const Frame& one) { return !one.function.starts_with("std::"); });
  return caller->function.starts_with("torch::autograd::VariableType::") ? Held::graph : Held::blocks;
}

/// Adds up the groups that have the same key. The largest comes first.
template <typename Key>
std::vector<GrowthSite> gathered(const std::vector<GrowthSite>& groups, Key key_of) {
  std::map<decltype(key_of(GrowthSite{})), GrowthSite> by_key;
  std::map<decltype(key_of(GrowthSite{})), double> largest;
  for (const GrowthSite& group : groups) {
    GrowthSite& all = by_key[key_of(group)];
    const std::pair shares(all.share + group.share, all.tensor_share + group.tensor_share);
    Holdings holdings = std::move(all.site.holdings);
    std::ranges::copy(group.site.holdings, std::back_inserter(holdings));
    if (group.share >= largest[key_of(group)]) all = group;
    all.site.holdings = std::move(holdings);
    largest[key_of(group)] = std::max(largest[key_of(group)], group.share);
    std::tie(all.share, all.tensor_share) = shares;
  }
  std::vector<GrowthSite> sums;
  sums.reserve(by_key.size());
  for (auto& [key, group] : by_key) sums.push_back(std::move(group));
  std::ranges::stable_sort(sums, std::greater(), &GrowthSite::share);
  return sums;
}

/// The user's line numbers, outermost first. Of two places in a loop's body, the later has the greater.
std::vector<int> position_in_step(const GrowthSite& group) {
  std::vector<int> lines;
  for (const Frame& frame : group.site.python_stack) {
    if (is_users_python_frame(frame)) lines.insert(lines.begin(), frame.line);
  }
  return lines;
}

/// Where a graph's nodes stay alive, LibTorch's tensors and blocks on their lines are the graph's too, and all become
/// one group. Nodes point back in time, so the one that the program keeps is on the last of those lines.
void fold_graph(std::vector<GrowthSite>& groups) {
  std::set<std::vector<int>> node_lines;
  for (const GrowthSite& group : groups) {
    if (group.held == Held::graph) node_lines.insert(position_in_step(group));
  }
  const auto first_part = std::stable_partition(groups.begin(), groups.end(), [&](const GrowthSite& one) {
    const bool is_libtorchs = one.held == Held::tensors || (one.held == Held::blocks && !one.site.stack.empty() &&
                                                            std::ranges::none_of(one.site.stack, is_extension_frame));
    return !(one.held == Held::graph || (is_libtorchs && node_lines.contains(position_in_step(one))));
  });
  const std::vector<GrowthSite> parts(first_part, groups.end());
  if (parts.empty()) return;
  GrowthSite graph = gathered(parts, [](const GrowthSite&) { return 0; })[0];
  graph.held = Held::graph;
  Holdings holdings = std::move(graph.site.holdings);
  graph.site = std::ranges::max(parts, {}, [](const GrowthSite& one) {
                 return std::pair(position_in_step(one), one.share);
               }).site;
  graph.site.holdings = std::move(holdings);
  groups.erase(first_part, groups.end());
  groups.push_back(std::move(graph));
}

/// What fills a pool allocates nothing that can be seen. But a library's objects mostly have a part from malloc too.
void find_lines_of_pools(std::vector<GrowthSite>& groups) {
  const auto library_of = [](const GrowthSite& one) {
    const Frame* frame = allocating_frame(one.site.stack);
    return frame == nullptr ? "" : frame->module;
  };
  for (GrowthSite& pool : groups) {
    double largest = 0;
    for (const GrowthSite& other : pool.held == Held::pool ? std::span(groups) : std::span<GrowthSite>()) {
      if (other.held != Held::blocks || other.share <= largest || other.site.python_stack.empty() ||
          library_of(other) != library_of(pool))
        continue;
      largest = other.share;
      pool.site.python_stack = other.site.python_stack;
      pool.line_fills_pool = true;
    }
  }
}

/// Without a line of the user's, only the native code tells causes apart.
auto place_of(const GrowthSite& one) {
  const std::string line = users_line(one.site.python_stack);
  const bool by_code = line.empty() || (buffer_name(one) == "block" && is_from_extension(one.site.stack));
  return std::tuple(line, one.held == Held::device_tensors, by_code ? kernel_of(one.site.stack) : Words());
}

bool has_container(const GrowthSite& one) { return one.holder && !one.holder->container.empty(); }

auto cause_of(const GrowthSite& one) {
  if (!has_container(one)) return place_of(one);
  return std::tuple("held by " + one.holder->container, one.held == Held::device_tensors, Words());
}

/// A library's own block may well belong to a Python object, by ways that a walk cannot follow.
std::optional<Holder> holder_of(const GrowthSite& group) {
  std::optional<Holder> holder = holder_of(group.site.holdings);
  return holder && holder->kind == HoldingKind::native && !is_walkable(group.held) ? std::nullopt : holder;
}

/// All that one place keeps is shared out among the holders of its blocks, as a tensor's small parts have none.
std::vector<GrowthSite> with_holders(const std::vector<GrowthSite>& groups) {
  std::vector<GrowthSite> held;
  for (GrowthSite& place : gathered(groups, place_of)) {
    for (HolderShare& part : by_holder(place.site.holdings)) {
      place.site.holdings = std::move(part.holdings);
      const std::optional<Holder> holder = holder_of(place);
      for (const GrowthSite& group : groups) {
        if (place_of(group) != place_of(place)) continue;
        GrowthSite& own = held.emplace_back(group);
        own.share *= part.share;
        own.tensor_share *= part.share;
        own.holder = holder;
        own.site.holdings = std::exchange(place.site.holdings, {});
      }
    }
  }
  return held;
}

std::string advice_for_holder(Holder holder, Held held) {
  if (held == Held::graph && holder.kind == HoldingKind::plain) holder.kind = HoldingKind::graph;
  return advice_for(holder);
}

}  // namespace

std::vector<GrowthSite> growth_sites_among(const std::vector<SiteShare>& sites) {
  double all_bytes = 0;
  for (const SiteShare& site : sites) all_bytes += static_cast<double>(site.bytes);
  std::vector<GrowthSite> groups;
  groups.reserve(sites.size());
  for (const SiteShare& site : sites) {
    const double share = static_cast<double>(site.bytes) / all_bytes;
    groups.push_back({held_by(site), site, share, site.kind == BlockKind::tensor ? share : 0});
  }
  fold_graph(groups);
  find_lines_of_pools(groups);
  groups = gathered(groups, [](const GrowthSite& one) { return std::pair(place_of(one), one.held); });
  groups = with_holders(groups);
  // Small parts only add to a cause that stands by itself. MKL keeps buffers for each size of work and each thread.
  std::set<decltype(cause_of({}))> causes;
  const auto part_of = [](const GrowthSite& one) {
    return std::pair(cause_of(one), has_container(one) ? Held::blocks : one.held);
  };
  for (const GrowthSite& one : gathered(groups, part_of)) {
    if (causes.empty() || (one.share > kLeastShare && std::ranges::none_of(one.site.stack, is_mkl_frame)))
      causes.insert(cause_of(one));
  }
  std::erase_if(groups, [&](const GrowthSite& one) { return !causes.contains(cause_of(one)); });
  groups = gathered(groups, cause_of);
  for (GrowthSite& group : groups) group.holder = holder_of(group);
  return groups;
}

std::string describe_growth_site(const GrowthSite& group) {
  switch (group.held) {
    case Held::tensors: return "tensors";
    case Held::device_tensors: return "tensors on the device";
    case Held::graph: return "an autograd graph";
    case Held::arrays: return "NumPy arrays";
    case Held::python_objects: return "Python objects";
    case Held::pool:
    case Held::blocks:
    case Held::mappings: break;
  }
  std::string what = group.held == Held::mappings ? "mappings" : "blocks";
  for (const Frame& frame : group.site.stack) {
    if (is_onednn_frame(frame)) return "oneDNN's " + what;
    if (is_mkl_frame(frame)) return "MKL's " + what;
  }
  const Frame* frame = allocating_frame(group.site.stack);
  if (frame == nullptr) return what;
  if (frame->function == "new_mmap_object" || frame->module.starts_with("mmap."))
    return "shared memory or mmap objects";
  if (group.held == Held::pool) return "a pool of " + frame->module;
  return frame->function.starts_with("0x") ? what + " of " + frame->module : what + " of " + frame->function;
}

std::string advice_for(const GrowthSite& group) {
  if (group.holder) return advice_for_holder(*group.holder, group.held);
  switch (group.held) {
    case Held::graph:
      return "a tensor that requires grad outlives its step, most likely the result of this line, and keeps that "
             "step's graph. Keep its .detach() or .item() instead";
    case Held::pool:
      return group.line_fills_pool ? "something keeps what that library returns at this line"
                                   : "something keeps what that library returns, or it never takes that back. The "
                                     "stacks show only where the pool was made";
    default: break;
  }
  return std::ranges::any_of(group.site.stack, is_onednn_frame)
             ? "oneDNN's caches, as far as memprobe could count their entries, do not explain that. To be sure, set "
               "ONEDNN_PRIMITIVE_CACHE_CAPACITY=0 and LRU_CACHE_CAPACITY=1"
             : "";
}

bool is_walkable(Held held) { return held != Held::blocks && held != Held::mappings && held != Held::pool; }

std::string buffer_name(const GrowthSite& group) {
  if (group.held == Held::device_tensors) return "device-tensors";
  if (group.held == Held::graph && 2 * group.tensor_share > group.share) return "tensor";
  return group.held == Held::tensors ? "tensor" : (group.held == Held::arrays ? "ndarray" : "block");
}

}  // namespace memprobe

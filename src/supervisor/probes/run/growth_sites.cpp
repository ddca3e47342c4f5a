#include "supervisor/probes/run/growth_sites.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "supervisor/verdict/frames.h"

namespace memprobe {
namespace {

constexpr double kLeastShare = 0.05;

/// The frame that asked for the memory, or null.
const Frame* allocating_frame(const Stack& stack) {
  const auto frame = std::ranges::find_if_not(stack, is_library_frame);
  return frame == stack.end() ? nullptr : &*frame;
}

bool is_onednn_frame(const Frame& frame) {
  const auto in = [&](std::string_view prefix) { return frame.function.starts_with(prefix); };
  return in("dnnl") || in("ideep::") || in("mkldnn_") || frame.module.starts_with("libdnnl");
}

Held held_by(const SiteShare& site) {
  if (site.kind == BlockKind::tensor) return Held::tensors;
  if (site.kind == BlockKind::device_tensor) return Held::device_tensors;
  const Frame* frame = allocating_frame(site.stack);
  if (frame != nullptr && is_interpreter_frame(*frame)) return Held::python_objects;
  if (site.kind == BlockKind::mapping) return Held::mappings;
  if (frame == nullptr) return Held::blocks;
  if (is_numpy_frame(*frame)) return Held::arrays;
  // These allocate a node of the graph themselves, and all else through other functions.
  const auto caller =
      std::ranges::find_if(site.stack, [](const Frame& one) { return !one.function.starts_with("std::"); });
  return caller->function.starts_with("torch::autograd::VariableType::") ? Held::graph : Held::blocks;
}

/// Adds up the groups that have the same key. The largest comes first.
template <typename Key>
std::vector<GrowthSite> gathered(const std::vector<GrowthSite>& groups, Key key_of) {
  std::map<decltype(key_of(GrowthSite{})), GrowthSite> by_key;
  for (const GrowthSite& group : groups) {
    GrowthSite& all = by_key[key_of(group)];
    const double share = all.share + group.share;
    if (group.site.bytes >= all.site.bytes) all = group;
    all.share = share;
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

/// Where a graph's nodes stay alive, the blocks on their lines are the graph's too. Nodes point back in
/// time, so the one that the program keeps is the last of its step. Returns that one.
std::optional<GrowthSite> recognise_graph(std::vector<GrowthSite>& groups) {
  const auto is_graph = [](const GrowthSite& group) { return group.held == Held::graph; };
  std::vector<GrowthSite> nodes;
  std::ranges::copy_if(groups, std::back_inserter(nodes), is_graph);
  nodes = gathered(nodes, position_in_step);
  if (nodes.empty()) return std::nullopt;
  GrowthSite last = *std::ranges::max_element(nodes, {}, position_in_step);
  for (GrowthSite& group : groups) {
    const auto on_its_line = [&](const GrowthSite& node) { return position_in_step(node) == position_in_step(group); };
    if (group.held == Held::blocks && !group.site.stack.empty() && std::ranges::any_of(nodes, on_its_line) &&
        std::ranges::none_of(group.site.stack, is_extension_frame))
      group.held = Held::graph;
  }
  return last;
}

}  // namespace

std::vector<GrowthSite> growth_sites_among(const std::vector<SiteShare>& sites) {
  double all_bytes = 0;
  for (const SiteShare& site : sites) all_bytes += static_cast<double>(site.bytes);
  std::vector<GrowthSite> groups;
  groups.reserve(sites.size());
  for (const SiteShare& site : sites)
    groups.push_back({held_by(site), site, static_cast<double>(site.bytes) / all_bytes});
  const std::optional<GrowthSite> kept_node = recognise_graph(groups);

  // A site stands alone if it is large enough. The smaller ones of each line stand together.
  const auto by_line = [](const GrowthSite& one) { return std::pair(one.held, users_line(one.site.python_stack)); };
  const auto by_code = [](const GrowthSite& one) {
    return std::pair(one.held, one.held == Held::graph ? Words() : kernel_of(one.site.stack));
  };
  const auto is_small = [](const GrowthSite& one) { return one.share <= kLeastShare; };
  groups = gathered(groups, [&](const GrowthSite& one) { return std::pair(by_line(one), by_code(one)); });
  groups = gathered(groups, [&](const GrowthSite& one) {
    return std::pair(by_line(one), is_small(one) ? std::pair(one.held, Words()) : by_code(one));
  });
  const auto kept = std::ranges::find_if(
      groups, [&](const GrowthSite& one) { return kept_node && by_line(one) == by_line(*kept_node); });
  if (kept != groups.end()) std::rotate(groups.begin(), kept, kept + 1);
  if (groups.size() > 1) groups.erase(std::remove_if(groups.begin() + 1, groups.end(), is_small), groups.end());
  return groups;
}

std::string describe_growth_site(const GrowthSite& group) {
  switch (group.held) {
    case Held::tensors: return "tensors";
    case Held::device_tensors: return "tensors on the GPU";
    case Held::graph: return "an autograd graph";
    case Held::arrays: return "NumPy arrays";
    case Held::python_objects: return "Python objects";
    case Held::blocks:
    case Held::mappings: break;
  }
  std::string what = group.held == Held::mappings ? "mappings" : "blocks";
  for (const Frame& frame : group.site.stack) {
    if (is_onednn_frame(frame)) return "oneDNN's " + what;
    if (frame.function.starts_with("mkl_") || frame.module.starts_with("libmkl")) return "MKL's " + what;
  }
  const Frame* frame = allocating_frame(group.site.stack);
  if (frame == nullptr) return what;
  return frame->function.starts_with("0x") ? what + " of " + frame->module : what + " of " + frame->function;
}

std::string advice_for(const GrowthSite& group) {
  switch (group.held) {
    case Held::graph:
      return "a tensor that requires grad outlives its step, most likely the result of this line, and keeps that "
             "step's graph. Keep its .detach() or .item() instead";
    case Held::device_tensors:
    case Held::tensors: return "something keeps a reference to each, such as a list, a dict or a view";
    case Held::python_objects: return "a list or dict may gain entries with each step";
    default: break;
  }
  return std::ranges::any_of(group.site.stack, is_onednn_frame)
             ? "oneDNN caches a kernel for each new shape, up to 1,024 of them. Run for longer, or set "
               "ONEDNN_PRIMITIVE_CACHE_CAPACITY=0 and LRU_CACHE_CAPACITY=1, to see whether that cache was still filling"
             : "";
}

std::string buffer_name(const GrowthSite& group) {
  if (group.held == Held::device_tensors) return "device-tensors";
  return group.held == Held::tensors ? "tensor" : (group.held == Held::arrays ? "ndarray" : "block");
}

}  // namespace memprobe

#include "supervisor/program/counts/peak_sites.h"

#include "common/layouts/torch_layout.h"

namespace memprobe {
namespace {

/// The others are summed up by role.
constexpr std::size_t kMostSitesShown = 300;
constexpr std::int64_t kAlwaysShownSiteBytes = 1 << 20;

/// The parts that have one Python stack, role, module and node.
struct PartGroup {
  PeakSite sum;
  const PeakSiteRecord* largest = nullptr;
  Holdings holdings;
};

/// PyTorch takes one from a device's allocator for each stream and thread, and keeps it.
bool is_cublas_workspace(const SentPeak& sent, const PeakSiteRecord& part, std::int64_t bytes) {
  const auto takes_workspace = [](const Frame& frame) {
    return matches_any("at::cuda::*Workspace* at::cuda::getCurrentCUDABlas*", frame.function);
  };
  return !part.shape.is_known && bytes >= kAlwaysShownSiteBytes &&
         std::ranges::any_of(sent.native_stack(part.site), takes_workspace);
}

std::vector<PartGroup> groups_of(const SentPeak& sent, const ModuleAccount& account, Peak& peak) {
  std::map<std::tuple<std::uint32_t, std::uint32_t, Role, std::string, std::string, std::uint32_t>, PartGroup> by_place;
  for (const PeakSiteRecord& part : sent.parts) {
    for (std::size_t i = 0; i < part.bytes.size(); ++i) {
      if (part.bytes[i] <= 0) continue;
      const auto role = static_cast<Role>(i);
      if (peak.gpu && role == Role::tensors && is_cublas_workspace(sent, part, part.bytes[i])) {
        PartGroup& all = by_place[{0, 0, Role::other, "", "", 0}];
        all = {{.bytes = all.sum.bytes + part.bytes[i],
                .blocks = all.sum.blocks + part.blocks[i],
                .holder = Holder{.path = "cuBLAS, as its workspace"}},
               &part};
        peak.roles.of(Role::tensors) -= part.bytes[i];
        peak.roles.of(Role::other) += part.bytes[i];
        continue;
      }
      const std::uint32_t stack = sent.process.site(part.site).python_stack;
      const std::uint32_t maker = part.layer.has_maker ? sent.process.site(part.layer.maker_site).python_stack : 0;
      const std::string module = account.name_of(part, role);
      const std::string operator_name = operator_of(part.layer);
      PartGroup& group = by_place[{stack, stack == 0 ? part.site : 0, role, module, operator_name, maker}];
      group.sum = {.bytes = group.sum.bytes + part.bytes[i],
                   .blocks = group.sum.blocks + part.blocks[i],
                   .role = role,
                   .is_sampled = group.sum.is_sampled || part.is_sampled,
                   .module = module,
                   .operator_name = operator_name};
      if (group.largest == nullptr || part.bytes[i] > group.largest->bytes[i]) group.largest = &part;
      // The site's holders are those of other layers' finished gradients.
      const bool is_in_flight = !operator_name.empty() && role == Role::tensors;
      if (const SiteHoldings* known = is_in_flight ? nullptr : sent.holdings.of(part.site, sent.pauses))
        std::ranges::copy(known->in_role(role).scaled_to(part.bytes[i]), std::back_inserter(group.holdings));
    }
  }
  std::vector<PartGroup> groups;
  groups.reserve(by_place.size());
  for (auto& [place, group] : by_place) groups.push_back(std::move(group));
  std::ranges::stable_sort(groups, std::greater(), [](const PartGroup& one) { return one.sum.bytes; });
  return groups;
}

Elements elements_in(const PeakSiteRecord& part, const SiteHoldings* known) {
  const TensorShape& shape = part.shape;
  if (!shape.is_known) return known != nullptr ? known->largest_array : Elements();
  return {torch_layout::name_of_element(shape.scalar_type),
          {shape.sizes.begin(), shape.sizes.begin() + std::min<std::size_t>(shape.rank, shape.sizes.size())}};
}

/// A loss that a script computes by itself is known by the graph that saves it.
Phase phase_in(const PeakSite& site) {
  const Phase phase = site.operator_name.empty() ? phase_of(site.python_stack) : Phase::backward;
  return phase == Phase::other && site.role == Role::activations ? Phase::forward : phase;
}

/// Sites of small blocks are estimates, and may lag behind the peak. What they do not explain is `other`, or on a GPU
/// `tensors`.
void add_the_rest(Peak& peak) {
  RoleBytes rest = peak.roles;
  for (const PeakSite& site : peak.sites) rest.of(site.role) -= site.bytes;
  std::int64_t missing = peak.live_bytes - peak.roles.total();
  for (std::size_t role = rest.size() - (peak.gpu ? 1 : 0); role-- > 0;) {
    const std::int64_t taken = std::max(missing, -peak.roles[role]);
    missing -= taken;
    peak.roles[role] += taken;
    if (rest[role] + taken > 0) peak.sites.push_back({.bytes = rest[role] + taken, .role = static_cast<Role>(role)});
  }
  std::ranges::stable_sort(peak.sites, std::greater(), &PeakSite::bytes);
}

}  // namespace

void add_sites(const SentPeak& sent, const PythonStacks& python_stacks, Peak& peak) {
  const CountedProcess& process = sent.process;
  const auto stack_of = [&](std::uint32_t site) {
    return python_stacks.with_source(process.site(site).python_stack, process.folder);
  };
  const ModuleAccount account(process.models, sent.parts, peak.live_bytes);
  peak.modules = account.modules();
  peak.phase = phase_of(peak.python_stack);
  for (auto& [site, largest, holdings] : groups_of(sent, account, peak)) {
    if (site.bytes < (peak.sites.size() < kMostSitesShown ? kLeastShownSiteBytes : kAlwaysShownSiteBytes)) break;
    site.python_stack = stack_of(largest->site);
    if (largest->layer.has_maker) site.forward_stack = stack_of(largest->layer.maker_site);
    site.stack = sent.native_stack(largest->site);
    if (!site.holder) site.holder = holder_of_all(holdings, site.bytes);
    // A library's own block may well belong to a Python object, by ways that a walk cannot follow.
    if (site.role == Role::other && site.holder && site.holder->kind == HoldingKind::native) site.holder.reset();
    site.elements = elements_in(*largest, sent.holdings.of(largest->site, sent.pauses));
    site.phase = phase_in(site);
    if (peak.phase == Phase::other && site.python_stack == peak.python_stack) peak.phase = site.phase;
    peak.sites.push_back(std::move(site));
  }
  for (const PeakSiteRecord& part : sent.parts)
    std::ranges::transform(peak.roles, part.bytes, peak.roles.begin(), std::plus());
  add_the_rest(peak);
}

}  // namespace memprobe

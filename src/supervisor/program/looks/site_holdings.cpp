#include "supervisor/program/looks/site_holdings.h"

#include <algorithm>

namespace memprobe {
namespace {

constexpr std::size_t kPathsPerHolding = 6;
constexpr std::size_t kMostVariables = 8;
/// Smaller holdings, as a share of all that were asked about, get no paths.
constexpr double kLeastShareWithPaths = 1.0 / 1024;
/// A walk sees only some of the objects in an arena, and none of its gaps. From this share on they stand for all.
constexpr double kLeastSeenShareOfPool = 0.125;
/// A site is settled when no more than this share of it is left open.
constexpr double kMostOpenShare = 0.1;

struct SiteTally {
  std::int64_t bytes = 0;
  std::int64_t explained_bytes = 0;
  std::int64_t passing_bytes = 0;   ///< that are held only for the moment
  std::int64_t walkable_bytes = 0;  ///< of the rest, those that an object should lead to
  bool is_pool = false;
  bool is_of_arenas = false;

  [[nodiscard]] bool stands_for_all() const {
    return is_of_arenas && explained_bytes > scaled(bytes, kLeastSeenShareOfPool);
  }
  [[nodiscard]] double scale() const {
    return stands_for_all() ? static_cast<double>(bytes) / static_cast<double>(explained_bytes) : 1;
  }
  [[nodiscard]] std::int64_t unheld_bytes() const {
    return stands_for_all() ? 0 : std::max<std::int64_t>(bytes - explained_bytes - passing_bytes, 0);
  }
};

/// A HeldBlock with what the job says of it.
struct Held : heap::HeldBlock {
  const WantedBlock* counted;
  std::int64_t bytes;
};

std::vector<Held> held_blocks_of(const heap::HeapWalk& walk, const std::vector<WantedBlock>& blocks) {
  std::vector<Held> all;
  for (heap::HeldBlock one : walk.held_blocks()) {
    const WantedBlock& block = blocks[one.block];
    if (one.holder == heap::kNoObject && block.is_unfinished) one.kind.reset();
    if (!block.is_gone)
      all.push_back({one, &block, one.pool_bytes != 0 ? static_cast<std::int64_t>(one.pool_bytes) : block.bytes});
  }
  return all;
}

std::map<std::uint32_t, SiteTally> tallies_of(const std::vector<Held>& all) {
  std::map<std::uint32_t, SiteTally> tallies;
  for (const Held& held : all) {
    SiteTally& tally = tallies[held.counted->site];
    tally.is_pool = held.counted->maker == Maker::python_pool;
    tally.is_of_arenas = tally.is_pool && held.counted->size <= kMostPieceBytes;
    if (held.pool_bytes == 0) tally.bytes += held.bytes;
    if (!held.kind) {
      tally.passing_bytes += held.bytes;
    } else if (held.holder != heap::kNoObject) {
      tally.explained_bytes += held.bytes;
    } else if (held.counted->maker != Maker::native) {
      tally.walkable_bytes += held.bytes;
    }
  }
  return tallies;
}

/// A block keeps its owner only if that holds enough to be worth asking about. Its owner is then a variable's number.
void number_variables(heap::HeapWalk& walk, std::vector<Held>& all, std::int64_t least_bytes, LookResult& result) {
  std::map<std::uint32_t, std::int64_t> owned;
  for (Held& held : all)
    owned[held.owner = held.kind == HoldingKind::plain ? held.owner : heap::kNoObject] += held.bytes;
  std::map<std::uint32_t, std::uint32_t> numbers;
  for (const auto& [owner, bytes] : owned) {
    if (owner == heap::kNoObject || bytes < least_bytes || result.variables.size() == kMostVariables) continue;
    if (std::optional<heap::OwnVariable> variable = walk.own_variable(owner)) {
      result.variables.push_back(std::move(*variable));
      numbers[owner] = static_cast<std::uint32_t>(result.variables.size());
    }
  }
  for (Held& held : all) held.owner = numbers[held.owner];
}

/// The process itself tells the shapes of tensors.
void add_largest_arrays(heap::HeapWalk& walk, const std::vector<Held>& all, LookResult& result) {
  std::map<std::uint32_t, const Held*> largest;
  for (const Held& held : all) {
    if (held.user == heap::kNoObject || held.counted->kind != BlockKind::block) continue;
    const Held*& own = largest[held.counted->site];
    if (own == nullptr || held.counted->size > own->counted->size) own = &held;
  }
  for (const auto& [site, held] : largest) result.sites[site].largest_array = walk.elements_of(held->user);
}

Holding holding_of(const std::vector<const Held*>& alike, HoldingKind kind) {
  Holding holding{.kind = kind, .role = alike[0]->counted->role, .variable = alike[0]->owner, .is_young = true};
  for (const Held* held : alike) {
    const std::int64_t stands_for =
        std::max<std::int64_t>(held->bytes / static_cast<std::int64_t>(held->counted->size), 1);
    holding.bytes += held->bytes;
    holding.blocks += stands_for;
    holding.has_other_variables |= held->has_other_variables;
    holding.allows_no_saving |=
        held->counted->maker == Maker::pinned || (kind == HoldingKind::view && held->was_written);
    holding.is_young = holding.is_young && held->counted->is_young;
    holding.used_bytes += kind == HoldingKind::view ? stands_for * static_cast<std::int64_t>(held->used_bytes) : 0;
  }
  return holding;
}

/// They are spread evenly over the bytes.
std::vector<HolderPath> paths_to(heap::HeapWalk& walk, const std::vector<const Held*>& alike, std::int64_t bytes) {
  std::vector<HolderPath> paths;
  const std::size_t count = std::min(alike.size(), kPathsPerHolding);
  std::int64_t passed = 0;
  for (const Held* held : alike) {
    passed += held->bytes;
    while (paths.size() < count &&
           passed > scaled(bytes, (static_cast<double>(paths.size()) + 0.5) / static_cast<double>(count)))
      paths.push_back(walk.path_to(held->holder));
  }
  return paths;
}

}  // namespace

SiteBytes unexplained_by(const heap::HeapWalk& walk, const std::vector<WantedBlock>& blocks) {
  SiteBytes unexplained;
  for (const auto& [site, tally] : tallies_of(held_blocks_of(walk, blocks))) {
    if (const std::int64_t bytes = std::min(tally.unheld_bytes(), tally.walkable_bytes)) unexplained[site] = bytes;
  }
  return unexplained;
}

void add_holdings(heap::HeapWalk& walk, const std::vector<WantedBlock>& blocks, std::int64_t least_variable_bytes,
                  LookResult& result) {
  std::vector<Held> all = held_blocks_of(walk, blocks);
  std::erase_if(all, [&](const Held& one) {
    return result.sites.contains(one.counted->site) && result.sites.at(one.counted->site).is_settled;
  });
  const std::map<std::uint32_t, SiteTally> tallies = tallies_of(all);
  std::int64_t all_bytes = 0;
  for (const auto& [site, tally] : tallies) {
    all_bytes += tally.bytes;
    const std::int64_t open_bytes = walk.saw_all() ? 0 : tally.unheld_bytes();
    const bool is_mostly_passing = 2 * tally.passing_bytes > tally.bytes;
    result.sites[site] = {tally.bytes, open_bytes <= scaled(tally.bytes, kMostOpenShare) && !is_mostly_passing};
  }
  add_largest_arrays(walk, all, result);
  number_variables(walk, all, least_variable_bytes, result);
  std::map<std::tuple<std::uint32_t, Role, HoldingKind, std::uint32_t, std::uint32_t>, std::vector<const Held*>> groups;
  for (const Held& held : all) {
    if (held.kind)
      groups[{held.counted->site, held.counted->role, *held.kind, held.owner, walk.container_of(held.holder)}]
          .push_back(&held);
  }
  for (const auto& [key, alike] : groups) {
    const auto& [site, role, kind, variable, container] = key;
    const SiteTally& tally = tallies.at(site);
    Holding holding = holding_of(alike, kind);
    if (kind != HoldingKind::native && (tally.is_pool || holding.bytes >= scaled(all_bytes, kLeastShareWithPaths)))
      holding.paths = paths_to(walk, alike, holding.bytes);
    holding.bytes = kind != HoldingKind::native ? scaled(holding.bytes, tally.scale())
                                                : (walk.saw_all() ? std::min(holding.bytes, tally.unheld_bytes()) : 0);
    if (holding.bytes != 0) result.sites[site].holdings.push_back(std::move(holding));
  }
}

}  // namespace memprobe

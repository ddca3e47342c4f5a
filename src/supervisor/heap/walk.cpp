#include "supervisor/heap/walk.h"

#include <algorithm>
#include <set>

#include "supervisor/heap/deletion.h"

namespace memprobe::heap {
namespace {

/// A larger pool is a reserve, which is mostly untouched.
constexpr std::uint64_t kMostArenaBytes = 1 << 20;

}  // namespace

HeapWalk::HeapWalk(const MemoryImage& image, WalkInput input, Pace pace)
    : input_(std::move(input)),
      memory_(image),
      python_(memory_, input_.python),
      torch_(python_, [this](Address data) { return !input_.never_saved.contains(data); }),
      claims_(std::move(input_.blocks)),
      graph_({python_, torch_}, claims_, std::move(pace), {.ignores_borrowers = input_.ignores_borrowers}),
      variables_(python_, graph_, input_.own_packages),
      paths_({python_, torch_}, graph_, variables_) {}

/// Under PYTHONMALLOC=malloc there are no pools, and objects are looked for around those that are known.
std::vector<Extent> HeapWalk::places_of_objects() {
  constexpr std::uint64_t kPieceBytes = 65'536;
  std::vector<Extent> places;
  if (std::ranges::any_of(input_.pools, [&](Extent pool) { return pool.holds(python_.place.modules); })) {
    for (const Extent pool : input_.pools)
      std::ranges::copy(
          pool.size <= kMostArenaBytes ? std::vector<TouchedPages>{{pool}} : memory_.image().touched_parts(pool),
          std::back_inserter(places));
    return places;
  }
  std::set<Address> pieces;
  for (const WalkedObject& object : graph_.objects()) {
    if (is_pythons(object.kind)) pieces.insert(object.address / kPieceBytes * kPieceBytes);
  }
  for (const Address piece : pieces) {
    if (places.empty() || places.back().end() != piece) places.push_back({piece, 0});
    places.back().size += kPieceBytes;
  }
  return places;
}

void HeapWalk::walk_the_rest() {
  walked_the_rest_ = true;
  for (const Extent place : places_of_objects()) {
    if (!was_stopped()) graph_.add_unreached_in(place);
  }
  graph_.walk_up_to(Tier::unreached);
}

void HeapWalk::finish() {
  graph_.allow_for_unseen_references(saw_all());
  if (saw_all()) graph_.confirm_garbage();
}

/// The user's one that has the tensor or the array itself.
std::uint32_t HeapWalk::variable_close_to(std::uint32_t holder) const {
  constexpr int kStepsToStorage = 3;
  const std::deque<WalkedObject>& all = graph_.objects();
  for (int steps = 0; steps < kStepsToStorage && all[holder].kind != ObjectKind::variable; ++steps)
    holder = all[holder].parent;
  return all[holder].kind == ObjectKind::variable && all[holder].tier == Tier::users ? holder : kNoObject;
}

std::vector<HeldBlock> HeapWalk::held_blocks() const {
  const std::vector<Block>& blocks = claims_.blocks();
  std::vector<HeldBlock> held(blocks.size());
  std::vector<std::uint8_t> through(blocks.size(), kNoPath);
  std::vector<std::uint64_t> bytes_of_users(blocks.size());
  for (std::uint32_t i = 0; i < held.size(); ++i) held[i] = {.block = i, .owner = kAnyOwner};
  const auto is_sure = [](std::uint8_t bits) { return (bits & kThroughUnknown) == 0; };
  for (const Claim& claim : claims_.claims()) {
    const WalkedObject& object = graph_.objects()[claim.object];
    if (blocks[claim.block].is_pool) {
      held.push_back({claim.block, claim.bytes, claim.bytes, claim.object, object.owner,
                      kind_by_paths(object.through, false, saw_all())});
      continue;
    }
    HeldBlock& one = held[claim.block];
    if (one.holder == kNoObject || (!is_sure(through[claim.block]) && is_sure(object.through)))
      one.holder = claim.object;
    through[claim.block] &= object.through;
    if (object.owner != kAnyOwner && object.owner != one.owner)
      one.owner = one.owner == kAnyOwner ? object.owner : kNoObject;
    if (claim.is_data != 0 && object.kind != ObjectKind::storage && claim.bytes > bytes_of_users[claim.block]) {
      one.user = claim.object;
      bytes_of_users[claim.block] = claim.bytes;
    }
    one.was_written |= object.kind == ObjectKind::tensor && torch_.was_written(object.address);
    one.used_bytes += claim.is_data == 0 || object.is_used ? claim.bytes : 0;
    one.kind = kind_by_paths(through[claim.block], 2 * one.used_bytes <= blocks[claim.block].extent.size, saw_all());
  }
  for (HeldBlock& one : held) {
    one.owner = one.owner == kAnyOwner || was_stopped() ? kNoObject : one.owner;
    if (one.owner == kNoObject && one.holder != kNoObject && input_.ignores_borrowers)
      one.has_other_variables = (one.owner = variable_close_to(one.holder)) != kNoObject;
  }
  return held;
}

std::uint32_t HeapWalk::container_of(std::uint32_t holder) {
  constexpr std::uint64_t kLeastEntries = 16;
  const std::deque<WalkedObject>& all = graph_.objects();
  if (all[holder].through == kNoPath) return kNoObject;
  std::vector<std::uint32_t> path;
  for (; holder != kNoObject && containers_.try_emplace(holder).second; holder = all[holder].parent)
    path.push_back(holder);
  Container found = containers_[holder];
  for (auto one = path.rbegin(); one != path.rend(); ++one) {
    const WalkedObject& object = all[*one];
    if (object.kind == ObjectKind::variable) found = {*one};
    if (!found.is_large && !object.is_namespace && entries_of(python_, object.address, object.kind) >= kLeastEntries)
      found = {*one, true};
    containers_[*one] = found;
  }
  return found.object;
}

Elements HeapWalk::elements_of(std::uint32_t user) {
  const WalkedObject& object = graph_.objects()[user];
  if (object.kind == ObjectKind::array) return elements_of_array(python_, object.address);
  return object.kind == ObjectKind::tensor ? torch_.elements_of(object.address) : Elements();
}

std::optional<OwnVariable> HeapWalk::own_variable(std::uint32_t owner) {
  const ProgramVariable& variable = variables_.numbered(graph_.objects()[owner].address);
  if (variable.code == 0 || variable.is_shared) return std::nullopt;
  return OwnVariable{python_.text_of(variable.name), variable.offset, place_of_code(python_, variable.code),
                     is_freed_quietly({python_, torch_}, graph_, owner)};
}

}  // namespace memprobe::heap

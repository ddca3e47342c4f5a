#include "in_process/program/holders/object_graph.h"

#include <bit>
#include <utility>

#include "memprobe/walk_record.h"
#include "in_process/guard/signals.h"
#include "in_process/program/holders/live_blocks.h"
#include "in_process/program/holders/page_vector.h"
#include "in_process/program/holders/python_objects.h"
#include "in_process/program/holders/torch_objects.h"

namespace memprobe::guard {
namespace {

constinit PageVector<WalkedObject> walked;
/// A hash table of their numbers, which takes a quarter of the room that an AddressTable would.
constinit PageVector<std::uint32_t> numbers_by_address;
/// Objects that were expanded before another path to them was found.
constinit PageVector<std::uint32_t> changed_objects;
constinit bool was_stopped = false;
// What `follow_reference` is doing, as a visitor has no argument for that.
constinit std::uint32_t referrer = kNoObject;
constinit bool is_first_expansion = false;

/// Objects that lie side by side are mostly met together, so they get cells side by side.
std::uint32_t& cell_of(std::uintptr_t address) {
  const std::size_t mask = numbers_by_address.size() - 1;
  const std::size_t hash = (address >> 9U) * 0x9e3779b97f4a7c15 >> 32U;
  std::size_t i = (hash + (address >> 5U)) & mask;
  while (numbers_by_address[i] != kNoObject && walked[numbers_by_address[i]].address != address)
    i = (i + (hash >> 8U | 1U)) & mask;
  return numbers_by_address[i];
}

bool make_room_for_object() {
  was_stopped = was_stopped || walked.size() > kMostWalkedObjects || (walked.size() == 0 && !walked.push_back({}));
  if (was_stopped || 2 * walked.size() < numbers_by_address.size()) return !was_stopped;
  numbers_by_address.clear();
  was_stopped = !numbers_by_address.resize(std::max(4 * std::bit_floor(walked.size()), 16'384U));
  for (std::uint32_t number = 1; !was_stopped && number < walked.size(); ++number) {
    if (walked[number].kind != ObjectKind::variable) cell_of(walked[number].address) = number;
  }
  return !was_stopped;
}

/// Returns its number, or none. One that is new counts as garbage until a path leads to it.
std::uint32_t find_or_add(std::uintptr_t address, ObjectKind kind) {
  if (!make_room_for_object()) return kNoObject;
  std::uint32_t no_cell = kNoObject;
  std::uint32_t& cell = kind == ObjectKind::variable ? no_cell : cell_of(address);
  if (cell != kNoObject) return cell;
  was_stopped = !walked.push_back({.address = address,
                                   .owner = kAnyOwner,
                                   .kind = kind,
                                   .tier = Tier::unreached,
                                   .through = kGarbage,
                                   .has_weak_parent = true});
  return cell = was_stopped ? kNoObject : walked.size() - 1;
}

void take_path(std::uint32_t number, std::uint8_t through, std::uint32_t owner) {
  WalkedObject& object = walked[number];
  const std::pair before(object.through, object.owner);
  object.through &= through;
  if (owner != kAnyOwner && owner != object.owner) object.owner = object.owner == kAnyOwner ? owner : kNoObject;
  if (!object.is_expanded || object.is_queued || before == std::pair(object.through, object.owner)) return;
  object.is_queued = true;
  was_stopped = !changed_objects.push_back(number) || was_stopped;
}

Tier least_tier_of(ObjectKind kind, const WalkedObject& parent) {
  using enum ObjectKind;
  if (kind == type && parent.kind != variable) return Tier::libraries;
  return is_of_graph(kind) || kind == optimizer || kind == exception || kind == traceback ? Tier::roundabout
                                                                                          : Tier::users;
}

void follow_reference(const Reference& reference) {
  if (reference.kind == ObjectKind::atom && !may_be_sampled_object(reference.target)) return;
  const std::uint32_t number = find_or_add(reference.target, reference.kind);
  if (number == kNoObject || walked[number].is_namespace) return;
  const WalkedObject& from = walked[referrer];
  WalkedObject& object = walked[number];
  if (object.through == kGarbage &&
      (from.through != kGarbage || object.parent == kNoObject || object.has_weak_parent)) {
    object.parent = referrer;
    object.has_weak_parent = reference.link == Link::back;
    object.tier = std::max(from.tier, least_tier_of(object.kind, from));
  }
  if (is_first_expansion && reference.link != Link::borrowed) --object.unseen_references;
  object.is_used = object.is_used || reference.link <= Link::borrowed;
  std::uint8_t through = from.through;
  if (from.kind == ObjectKind::exception || from.kind == ObjectKind::traceback) through |= kThroughException;
  // What else holds a node is not known, so no variable owns what lies beyond one.
  const bool in_graph = is_of_graph(from.kind) && from.through != kGarbage;
  take_path(number, in_graph ? through | kThroughGraph : through, in_graph ? kNoObject : from.owner);
}

void expand(std::uint32_t number) {
  const WalkedObject object = walked[number];
  referrer = number;
  is_first_expansion = !object.is_expanded;
  walked[number].is_expanded = true;
  walked[number].is_queued = false;
  faults([&] {
    if (is_first_expansion && object.kind != ObjectKind::node)
      walked[number].unseen_references +=
          is_pythons(object.kind) ? reference_count_of(object.address) : use_count_of(object.address);
    visit_torch_references(object.address, object.kind, follow_reference);
    if (is_pythons(object.kind)) visit_python_references(object.address, object.kind, follow_reference);
  });
}

}  // namespace

std::uint32_t add_variable(std::uint32_t number, Tier tier, const Reference& value) {
  const std::uint32_t variable = find_or_add(number, ObjectKind::variable);
  if (variable == kNoObject) return kNoObject;
  walked[variable] = {.address = number,
                      .owner = tier == Tier::users ? variable : kNoObject,
                      .kind = ObjectKind::variable,
                      .tier = tier,
                      .is_expanded = true};
  referrer = variable;
  is_first_expansion = true;
  follow_reference(value);
  return variable;
}

bool add_root(std::uintptr_t address, ObjectKind kind, Tier tier) {
  const std::uint32_t number = find_or_add(address, kind);
  if (number == kNoObject || walked[number].is_namespace) return false;
  walked[number] = {
      .address = address, .kind = kind, .tier = tier, .is_namespace = true, .is_expanded = tier == Tier::users};
  return true;
}

void add_temporary(std::uintptr_t address, ObjectKind kind) {
  const std::uint32_t number = find_or_add(address, kind);
  if (number != kNoObject && walked[number].through == kGarbage)
    walked[number] = {.address = address, .kind = kind, .tier = Tier::library_frames};
}

void walk_up_to(Tier tier) {
  if (tier == Tier::unreached)
    faults([] { visit_tracked_objects([](const Reference& one) { find_or_add(one.target, one.kind); }); });
  for (std::uint32_t number = 1; number < walked.size() && !was_stopped; ++number) {
    if (!walked[number].is_expanded && walked[number].tier <= tier) expand(number);
  }
}

void walk_some_steps(int steps) {
  for (std::uint32_t number = 1; steps > 0; --steps) {
    for (const std::uint32_t end = walked.size(); number < end && !was_stopped; ++number) {
      if (!walked[number].is_expanded && walked[number].tier == Tier::users) expand(number);
    }
  }
}

void allow_for_unseen_references() {
  for (std::uint32_t number = 1; number < walked.size(); ++number) {
    if (static_cast<std::int32_t>(walked[number].unseen_references) <= 0) continue;
    if (walked[number].through == kGarbage) walked[number].parent = kNoObject;
    walked[number].is_used = true;
    take_path(number, 0, kNoObject);
  }
  for (std::uint32_t i = 0; i < changed_objects.size() && !was_stopped; ++i) expand(changed_objects[i]);
  changed_objects.clear();
}

std::span<const WalkedObject> walked_objects() { return {walked.begin(), walked.end()}; }

bool walk_was_stopped() { return was_stopped; }

void forget_walked_objects() {
  walked.clear();
  numbers_by_address.clear();
  changed_objects.clear();
  was_stopped = false;
  forget_python_types();
  forget_torch_classes();
}

}  // namespace memprobe::guard

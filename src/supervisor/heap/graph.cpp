#include "supervisor/heap/graph.h"

#include <algorithm>

namespace memprobe::heap {
namespace {

constexpr std::size_t kFirstCells = 16'384;
constexpr std::uint64_t kWorkBetweenPaces = 32'768;
constexpr std::uint64_t kLeastBulkEntries = 65'536;
/// The walk meets those that get a row early.
constexpr std::size_t kMostCountedContainers = 16'384;
constexpr std::size_t kMostObjects = std::size_t{1} << 30U;

/// Whatever the bytes say, the count stays in range.
void add_to_count(std::int32_t& count, std::int32_t more) {
  count = static_cast<std::int32_t>(std::clamp<std::int64_t>(std::int64_t{count} + more, INT32_MIN, INT32_MAX));
}

}  // namespace

std::optional<HoldingKind> kind_by_paths(std::uint8_t through, bool is_view, bool saw_all) {
  if (through == kNoPath) return saw_all ? std::optional(HoldingKind::cycle) : std::nullopt;
  if ((through & kThroughUnknown) != 0) return std::nullopt;
  if ((through & kThroughException) != 0) return HoldingKind::traceback;
  if ((through & kThroughGraph) != 0) return HoldingKind::graph;
  return is_view ? HoldingKind::view : HoldingKind::plain;
}

ObjectGraph::ObjectGraph(HeapObjects heap, Claims& claims, Pace pace, WalkRules rules)
    : heap_(heap),
      claims_(claims),
      pace_(std::move(pace)),
      tier_of_exceptions_(rules.takes_exceptions_last ? Tier::exceptions : Tier::roundabout),
      owner_by_borrower_(rules.ignores_borrowers ? kAnyOwner : kNoObject),
      reads_ahead_(rules.reads_ahead),
      has_changed_(std::move(rules.has_changed)),
      numbers_by_address_(kFirstCells),
      follower_{[this](const Reference& reference) { follow(reference); },
                [this](const Owned& owned) { is_first_expansion_ ? claims_.add(referrer_, owned) : void(); }} {}

/// Objects that lie side by side are mostly met together, so they get cells side by side.
std::uint32_t& ObjectGraph::cell_of(Address address) {
  const std::size_t mask = numbers_by_address_.size() - 1;
  const std::size_t hash = (address >> 9U) * 0x9e3779b97f4a7c15 >> 32U;
  std::size_t i = (hash + (address >> 5U)) & mask;
  while (numbers_by_address_[i] != kNoObject && objects_[numbers_by_address_[i]].address != address)
    i = (i + (hash >> 8U | 1U)) & mask;
  return numbers_by_address_[i];
}

/// Returns its number. One that is new has no path yet.
std::uint32_t ObjectGraph::find_or_add(Address address, ObjectKind kind) {
  if (3 * objects_.size() > 2 * numbers_by_address_.size()) {
    const std::size_t cells = 2 * std::exchange(numbers_by_address_, {}).size();
    numbers_by_address_.resize(cells);
    for (std::uint32_t number = 1; number < objects_.size(); ++number) {
      if (objects_[number].kind != ObjectKind::variable) cell_of(objects_[number].address) = number;
    }
  }
  std::uint32_t& cell = cell_of(address);
  if (cell != kNoObject) return cell;
  objects_.push_back({.address = address,
                      .owner = kAnyOwner,
                      .kind = kind,
                      .tier = Tier::unreached,
                      .through = kNoPath,
                      .has_weak_parent = true});
  return cell = static_cast<std::uint32_t>(objects_.size() - 1);
}

void ObjectGraph::count_work() {
  if (++work_ % kWorkBetweenPaces == 0 && !was_stopped_)
    was_stopped_ = objects_.size() > kMostObjects || !pace_(objects_.size());
}

void ObjectGraph::take_path(std::uint32_t number, std::uint8_t through, std::uint32_t owner) {
  WalkedObject& object = objects_[number];
  const std::pair before(object.through, object.owner);
  object.through &= through;
  if (owner != kAnyOwner && owner != object.owner) object.owner = object.owner == kAnyOwner ? owner : kNoObject;
  if (!object.is_expanded || object.is_queued || before == std::pair(object.through, object.owner)) return;
  object.is_queued = true;
  changed_.push_back(number);
}

Tier ObjectGraph::least_tier_of(const Reference& reference, const WalkedObject& parent) const {
  using enum ObjectKind;
  const ObjectKind kind = reference.kind;
  if (reference.link == Link::globals || (kind == type && parent.kind != variable)) return Tier::libraries;
  if (kind == exception || kind == traceback) return tier_of_exceptions_;
  if (is_of_graph(kind) || kind == optimizer) return Tier::roundabout;
  if (parent.tier == Tier::users && has_changed_ && has_changed_(parent, reference)) return Tier::bulk;
  return entries_of(heap_.python, reference.target, kind) >= kLeastBulkEntries ? Tier::bulk : Tier::users;
}

void ObjectGraph::follow(const Reference& reference) {
  count_work();
  if (was_stopped_) return;
  if (is_leaf(reference.kind) &&
      claims_.takes_leaf(is_first_expansion_ && reference.link != Link::borrowed ? referrer_ : kNoObject,
                         heap_.python.extent_of(reference.target), heap_.python.reference_count_of(reference.target)))
    return;
  const std::uint32_t number = find_or_add(reference.target, reference.kind);
  const WalkedObject& from = objects_[referrer_];
  WalkedObject& object = objects_[number];
  if (object.is_namespace) return;
  if (is_first_expansion_ && from.tier <= Tier::library_frames && from.kind < ObjectKind::array &&
      object.parent == kNoObject && read_ahead(reference))
    first_labels_[{from.address, reference.target}] = reference.label;
  if (object.through == kNoPath && (from.through != kNoPath || object.parent == kNoObject || object.has_weak_parent)) {
    object.parent = referrer_;
    object.has_weak_parent = reference.link == Link::back;
    object.tier = std::max(from.tier, least_tier_of(reference, from));
  }
  if (is_first_expansion_ && reference.link != Link::borrowed) add_to_count(object.unseen_references, -1);
  object.is_used = object.is_used || reference.link <= Link::borrowed;
  std::uint8_t through = from.through;
  if (from.kind == ObjectKind::exception || from.kind == ObjectKind::traceback) through |= kThroughException;
  // What else holds a node is not known, so no variable owns what lies beyond one.
  const bool in_graph = is_of_graph(from.kind) && from.through != kNoPath;
  take_path(number, in_graph ? through | kThroughGraph : through, in_graph ? kNoObject : from.owner);
}

void ObjectGraph::expand(std::uint32_t number) {
  count_work();
  WalkedObject& object = objects_[number];
  referrer_ = number;
  is_first_expansion_ = !object.is_expanded;
  object.is_expanded = true;
  object.is_queued = false;
  if (is_pythons(object.kind) && heap_.python.kind_of(object.address) != object.kind) return;  // it has been freed
  if (is_first_expansion_) {
    add_to_count(object.unseen_references, heap_.reference_count_of(object.address, object.kind));
    if (is_pythons(object.kind)) claims_.add(number, {heap_.python.extent_of(object.address)});
  }
  if (is_first_expansion_ && reads_ahead_ && walked_entries_.size() < kMostCountedContainers) {
    if (const std::uint64_t entries = entries_of(heap_.python, object.address, object.kind))
      walked_entries_[object.address] = entries;
  }
  heap_.visit(object.address, object.kind, follower_);
}

void ObjectGraph::expand_changed() {
  for (; !changed_.empty() && !was_stopped_; changed_.pop_front()) expand(changed_.front());
}

void ObjectGraph::add_variable(std::uint32_t number, Tier tier, const Reference& value) {
  referrer_ = static_cast<std::uint32_t>(objects_.size());
  objects_.push_back({.address = number,
                      .owner = tier == Tier::users ? referrer_ : owner_by_borrower_,
                      .kind = ObjectKind::variable,
                      .tier = tier,
                      .is_expanded = true});
  is_first_expansion_ = true;
  follow(value);
}

bool ObjectGraph::add_namespace(Address address, ObjectKind kind, Tier tier) {
  WalkedObject& object = objects_[find_or_add(address, kind)];
  if (object.is_namespace || (object.is_expanded && object.through != kNoPath)) return false;
  object = {.address = address, .kind = kind, .tier = tier, .is_namespace = true, .is_expanded = tier == Tier::users};
  return true;
}

bool ObjectGraph::read_ahead(const Reference& value) {
  return reads_ahead_ && heap_.read_ahead(value.target, value.kind);
}

Label ObjectGraph::first_label_between(Address from, Address target) const {
  const auto found = first_labels_.find({from, target});
  return found != first_labels_.end() ? found->second : Label();
}

std::uint64_t ObjectGraph::walked_entries_of(const WalkedObject& object) const {
  const auto found = walked_entries_.find(object.address);
  return found != walked_entries_.end() ? found->second : entries_of(heap_.python, object.address, object.kind);
}

void ObjectGraph::add_unreached(Address address, ObjectKind kind) {
  count_work();
  if (!was_stopped_) find_or_add(address, kind);
}

/// The entries of a table of pointers can look like objects.
void ObjectGraph::add_unreached_in(Extent memory) {
  visit_tracked_objects(heap_.python, memory, [&](Address object, ObjectKind kind) {
    count_work();
    if (cell_of(object) == kNoObject && is_in_collectors_list(heap_.python, object)) add_unreached(object, kind);
  });
}

void ObjectGraph::add_temporary(Address address, ObjectKind kind) {
  WalkedObject& object = objects_[find_or_add(address, kind)];
  if (object.through != kNoPath) return;
  object.is_temporary = true;
  object.tier = Tier::bulk;
}

void ObjectGraph::walk_up_to(Tier tier, std::size_t first) {
  for (auto number = static_cast<std::uint32_t>(first); number < objects_.size() && !was_stopped_; ++number) {
    if (!objects_[number].is_expanded && objects_[number].tier <= tier) expand(number);
  }
}

void ObjectGraph::walk_some_steps(int steps, Tier tier, std::size_t first) {
  for (auto number = static_cast<std::uint32_t>(first); steps > 0; --steps) {
    for (const std::size_t end = objects_.size(); number < end && !was_stopped_; ++number) {
      if (!objects_[number].is_expanded && objects_[number].tier <= tier) expand(number);
    }
  }
}

void ObjectGraph::allow_for_unseen_references(bool saw_all) {
  expand_changed();
  for (std::uint32_t number = 1; number < objects_.size(); ++number) {
    WalkedObject& object = objects_[number];
    const bool has_path = object.through != kNoPath;
    if (object.unseen_references <= 0 || object.is_namespace || !(has_path || saw_all)) continue;
    if (!has_path) object.parent = kNoObject;
    object.is_used = true;
    take_path(number, !has_path && object.is_temporary ? kThroughUnknown : 0, owner_by_borrower_);
  }
  expand_changed();
}

void ObjectGraph::confirm_garbage() {
  heap_.python.memory.forget_all();
  const auto is_garbage = [](const WalkedObject& one) { return one.through == kNoPath; };
  for (WalkedObject& object : objects_) {
    if (!is_garbage(object)) continue;
    const bool is_gone = is_pythons(object.kind) && heap_.python.kind_of(object.address) != object.kind;
    object.unseen_references =
        is_gone || !object.is_expanded ? INT32_MAX : heap_.reference_count_of(object.address, object.kind);
  }
  const Visitor counter{[&](const Reference& reference) {
    count_work();
    WalkedObject& target = objects_[cell_of(reference.target)];
    if (is_garbage(target) && reference.link != Link::borrowed) add_to_count(target.unseen_references, -1);
  }};
  for (const WalkedObject& object : objects_) {
    if (is_garbage(object) && object.unseen_references != INT32_MAX && !was_stopped_)
      heap_.visit(object.address, object.kind, counter);
  }
  for (std::uint32_t number = 1; number < objects_.size(); ++number) {
    WalkedObject& object = objects_[number];
    if (!is_garbage(object) || (object.unseen_references <= 0 && object.parent != kNoObject)) continue;
    object.parent = kNoObject;
    take_path(number, kThroughUnknown, kNoObject);
  }
  expand_changed();
}

}  // namespace memprobe::heap

#include "supervisor/heap/survey/holder_tree.h"

namespace memprobe::heap {
namespace {

/// A dict with more entries is a collection, and no record with fields.
constexpr std::uint64_t kMostFields = 32;
constexpr std::uint32_t kMostHolderDepth = 32;
constexpr std::size_t kMostHolders = 20'000;

/// Nothing is learnt from a path that starts at one of these.
bool is_only_a_block(ObjectKind kind) { return kind >= ObjectKind::array; }

bool is_collection(ObjectKind kind) {
  using enum ObjectKind;
  return kind == list || kind == dict || kind == set || kind == deque;
}

/// The walk does not follow code to its constants, nor an extension to its classes and functions.
bool is_left_by_imports(ObjectKind kind) {
  using enum ObjectKind;
  return kind == tuple || kind == set || kind == type || kind == function || kind == module || kind == weakref;
}

}  // namespace

HolderTree::HolderTree(HeapObjects heap, const ObjectGraph& graph, const PathFinder& paths, const Sizes& sizes)
    : heap_(heap), all_(graph.objects()), holders_(shared_count) {
  holders_[native_code].is_unreached = true;
  const std::vector<std::uint32_t> order = from_the_leaves(paths);
  std::vector<float> bytes_below(all_.size());
  for (const Piece& piece : sizes.pieces()) bytes_below[piece.object] += static_cast<float>(piece.amount.bytes);
  for (const std::uint32_t one : order)
    bytes_below[parents_[one]] += bytes_below[one] += static_cast<float>(sizes.small_bytes_of(one));
  for (auto one = order.rbegin(); one != order.rend(); ++one) {
    const std::uint32_t parent = parents_[*one];
    const std::uint32_t above = holders_of_[parent];
    const bool is_large = bytes_below[*one] >= kLeastHolderBytes && holders_.size() < kMostHolders;
    if (parent == kNoObject) {
      holders_of_[*one] = holder_for_root(*one, is_large);
    } else if (all_[*one].kind == ObjectKind::type && !is_collection(all_[parent].kind) && above >= shared_count &&
               !holders_[above].is_open && all_[*one].through != kNoPath) {
      // A class is no part of its first instance.
      holders_of_[*one] = is_large ? add_holder(*one, small_ones, holders_[above].is_unreached) : +small_ones;
    } else {
      const bool stands_alone = is_large && holders_[above].is_open && holders_[above].object == parent;
      holders_of_[*one] = stands_alone ? add_holder(*one, above, holders_[above].is_unreached) : above;
    }
  }
}

std::vector<std::uint32_t> HolderTree::from_the_leaves(const PathFinder& paths) {
  std::vector<std::uint32_t> children(all_.size());
  parents_.reserve(all_.size());
  for (const WalkedObject& object : all_) ++children[parents_.emplace_back(object.parent)];
  constexpr std::uint32_t kListed = UINT32_MAX;
  std::vector<std::uint32_t> order;
  order.reserve(all_.size());
  const auto list_upwards_from = [&](std::uint32_t one) {
    for (; one != kNoObject && children[one] == 0; --children[one = parents_[one]]) {
      order.push_back(one);
      children[one] = kListed;
    }
  };
  for (std::uint32_t one = 1; one < all_.size(); ++one) list_upwards_from(one);
  for (std::uint32_t one = 1; one < all_.size(); ++one) {
    if (children[one] == kListed) continue;
    const std::uint32_t last = std::exchange(parents_[paths.start_of_cycle(one)], kNoObject);
    --children[last];
    list_upwards_from(last);
  }
  holders_of_ = std::move(children);
  holders_of_[kNoObject] = small_ones;
  return order;
}

bool HolderTree::has_named_parts(std::uint32_t object) {
  using enum ObjectKind;
  const WalkedObject& own = all_[object];
  const WalkedObject& parent = all_[own.parent];
  switch (own.kind) {
    case variable:
    case other:
    case data_loader:
    case cell:
    case function:
    case method:
    case module:
    case type:
    case frame:
    case generator: return true;
    case tuple: return parent.kind == function;
    case dict: break;
    default: return false;
  }
  bool has_attributes = own.is_namespace || entries_of(heap_.python, own.address, dict) <= kMostFields;
  if (!has_attributes && is_pythons(parent.kind) && heap_.python.kind_of(parent.address) == parent.kind) {
    visit_python_references(heap_.python, parent.address, parent.kind, {[&](const Reference& one) {
                              has_attributes |= one.target == own.address && one.label.form == Label::attributes;
                            }});
  }
  return has_attributes;
}

/// As along a linked list, a tree, or closures that wrap each other.
bool HolderTree::repeats_a_class(const Entry& entry) {
  const auto class_of = [&](const Entry& one) {
    const WalkedObject& object = all_[one.object];
    if (object.kind == ObjectKind::function) return heap_.python.field(object.address, heap_.python.layout.func_code);
    return object.kind == ObjectKind::other ? heap_.python.field(object.address, heap_.python.layout.ob_type) : 0;
  };
  for (std::uint32_t above = entry.above; above >= shared_count; above = holders_[above].above) {
    if (class_of(entry) != 0 && class_of(holders_[above]) == class_of(entry)) return true;
  }
  return false;
}

std::uint32_t HolderTree::add_holder(std::uint32_t object, std::uint32_t above, bool is_unreached) {
  Entry entry{object, above, holders_[above].depth + 1, false, is_unreached};
  entry.is_open = entry.depth < kMostHolderDepth && all_[object].through != kNoPath && has_named_parts(object) &&
                  !repeats_a_class(entry);
  holders_.push_back(entry);
  return static_cast<std::uint32_t>(holders_.size() - 1);
}

std::uint32_t HolderTree::holder_for_root(std::uint32_t root, bool is_large) {
  const WalkedObject& object = all_[root];
  if (object.through == kNoPath && object.parent != kNoObject) {
    const auto [known, is_new] =
        garbage_holders_.try_emplace(is_pythons(object.kind) ? heap_.python.type_name_of(object.address) : "");
    return is_new ? known->second = add_holder(root, small_ones, false) : known->second;
  }
  if (object.kind == ObjectKind::variable || object.is_namespace)
    return is_large ? add_holder(root, small_ones, false) : +small_ones;
  if ((object.through & kThroughUnknown) != 0) return running_code;
  if (is_large && !is_only_a_block(object.kind)) return add_holder(root, small_ones, true);
  return is_left_by_imports(object.kind) ? small_ones : native_code;
}

}  // namespace memprobe::heap

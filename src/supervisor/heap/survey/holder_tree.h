#pragma once

// Each object has one best path, so the objects form trees. This cuts those into holders.

#include <map>

#include "supervisor/heap/paths.h"
#include "supervisor/heap/survey/sizes.h"

namespace memprobe::heap {

/// Less than this is no holder of its own.
inline constexpr std::int64_t kLeastHolderBytes = 64 << 10;

/// A holder is the last object on the way to its bytes that has a name which lasts: a variable or an attribute, but no
/// entry of a list, and no part of a model.
class HolderTree {
 public:
  /// The first holders stand for many objects each.
  enum Shared : std::uint8_t { small_ones, native_code, running_code, shared_count };

  HolderTree(HeapObjects heap, const ObjectGraph& graph, const PathFinder& paths, const Sizes& sizes);

  [[nodiscard]] std::uint32_t holder_of(std::uint32_t object) const { return holders_of_[object]; }
  /// 0 for one of the shared holders.
  [[nodiscard]] std::uint32_t object_of(std::uint32_t holder) const { return holders_[holder].object; }
  /// So it has only the small parts of its object.
  [[nodiscard]] bool is_open(std::uint32_t holder) const { return holders_[holder].is_open; }
  /// Whether no variable leads to it, though it is no garbage.
  [[nodiscard]] bool is_unreached(std::uint32_t holder) const { return holders_[holder].is_unreached; }

 private:
  struct Entry {
    std::uint32_t object = kNoObject;
    std::uint32_t above = small_ones;
    std::uint32_t depth = 0;
    bool is_open = false;  ///< so a large part of it is a holder of its own
    bool is_unreached = false;
  };

  /// Each object comes before its parent. It cuts each cycle open at its start.
  std::vector<std::uint32_t> from_the_leaves(const PathFinder& paths);
  [[nodiscard]] bool has_named_parts(std::uint32_t object);
  bool repeats_a_class(const Entry& entry);
  std::uint32_t add_holder(std::uint32_t object, std::uint32_t above, bool is_unreached);
  std::uint32_t holder_for_root(std::uint32_t root, bool is_large);

  HeapObjects heap_;
  const std::deque<WalkedObject>& all_;
  std::vector<std::uint32_t> parents_;
  std::vector<std::uint32_t> holders_of_;
  std::vector<Entry> holders_;
  std::map<std::string, std::uint32_t> garbage_holders_;  ///< by the type at which their cycles start
};

}  // namespace memprobe::heap

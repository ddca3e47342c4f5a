#pragma once

// A breadth-first walk from a program's variables. For each object it keeps the best path, and what all paths to it
// have in common.

#include <deque>
#include <map>
#include <optional>

#include "memprobe/holder.h"
#include "supervisor/heap/claims.h"
#include "supervisor/heap/heap_objects.h"

namespace memprobe::heap {

/// Paths of an earlier tier are preferred, however long they are.
enum class Tier : std::uint8_t {
  users,
  roundabout,  ///< through a graph, an optimizer or an exception
  library_frames,
  bulk,  ///< into a very large container, which would hold up the rest
  libraries,
  exceptions,  ///< where they come last
  unreached,
};

// Bits for what a path goes through.
inline constexpr std::uint8_t kThroughGraph = 1;
inline constexpr std::uint8_t kThroughException = 2;
/// It starts at the value of an unfinished expression, or at an object that changed as it was read.
inline constexpr std::uint8_t kThroughUnknown = 4;
/// No path leads to garbage, so this has all bits.
inline constexpr std::uint8_t kNoPath = UINT8_MAX;

/// How an object with those bits is held. None if its holder is passing, or changed as it was read.
std::optional<HoldingKind> kind_by_paths(std::uint8_t through, bool is_view, bool saw_all);

inline constexpr std::uint32_t kNoObject = 0;
/// For `owner`: no path has been seen, as to garbage.
inline constexpr std::uint32_t kAnyOwner = UINT32_MAX;

struct WalkedObject {
  Address address = 0;                 ///< of a variable: its number
  std::uint32_t parent = kNoObject;    ///< for garbage, an object that refers to it
  std::uint32_t owner = kNoObject;     ///< the user's variable at which all paths start, where that is so
  std::int32_t unseen_references = 0;  ///< once it is expanded
  ObjectKind kind = ObjectKind::none;
  Tier tier = Tier::users;
  std::uint8_t through = 0;  ///< what all paths go through
  bool is_namespace : 1 = false;
  bool is_expanded : 1 = false;
  bool is_queued : 1 = false;
  bool has_weak_parent : 1 = false;
  bool is_used : 1 = false;  ///< other than as the base of a view
  bool is_temporary : 1 = false;
};

/// Called now and then with the number of objects so far. The walk stops when it returns false.
using Pace = std::function<bool(std::size_t objects)>;

struct WalkRules {
  bool ignores_borrowers = false;  ///< so an object has an owner though a running call has it too
  /// A traceback leads to the frames of its callers, and so to all that libraries hold.
  bool takes_exceptions_last = false;
  bool reads_ahead = false;  ///< for a process that does not wait
  /// What a reference that has changed meanwhile leads to is walked late, so that a lasting path to it comes first.
  std::function<bool(const WalkedObject& from, const Reference&)> has_changed;
};

class ObjectGraph {
 public:
  ObjectGraph(HeapObjects heap, Claims& claims, Pace pace, WalkRules rules);

  void add_variable(std::uint32_t number, Tier tier, const Reference& value);
  /// A module's dict, or a frame that is running. False if it is known. Of the user's, each entry must be a variable.
  bool add_namespace(Address address, ObjectKind kind, Tier tier);
  /// For a value that is added only later.
  bool read_ahead(const Reference& value);
  /// An object that no path may lead to. It is a root only if it has references that the walk does not see.
  void add_unreached(Address address, ObjectKind kind);
  /// The same, for each of Python's tracked objects in that memory that is not known yet.
  void add_unreached_in(Extent memory);
  /// The same, for one that may be on a frame's stack of values.
  void add_temporary(Address address, ObjectKind kind);

  /// Follows the paths of that tier and those before it, from the objects that have that number or a later one.
  void walk_up_to(Tier tier, std::size_t first = 1);
  /// The same, by only that many references.
  void walk_some_steps(int steps, Tier tier, std::size_t first);
  /// An object with more references than were seen has a holder that is not known. This draws the consequences. Unless
  /// the walk `saw_all`, objects without a path stay as they are.
  void allow_for_unseen_references(bool saw_all);
  /// Reads what seems to be garbage again. True garbage cannot change.
  void confirm_garbage();

  /// For one small step of any work, so that the walk can be stopped.
  void count_work();

  /// The first stands for none.
  [[nodiscard]] const std::deque<WalkedObject>& objects() const { return objects_; }
  /// That of a reference to much data, which the program may have replaced since it was read ahead.
  [[nodiscard]] Label first_label_between(Address from, Address target) const;
  /// As many as the walk saw, of a container that the program may have filled further since.
  [[nodiscard]] std::uint64_t walked_entries_of(const WalkedObject& object) const;
  [[nodiscard]] bool was_stopped() const { return was_stopped_; }

 private:
  std::uint32_t& cell_of(Address address);
  std::uint32_t find_or_add(Address address, ObjectKind kind);
  [[nodiscard]] Tier least_tier_of(const Reference& reference, const WalkedObject& parent) const;
  void take_path(std::uint32_t number, std::uint8_t through, std::uint32_t owner);
  void follow(const Reference& reference);
  void expand(std::uint32_t number);
  void expand_changed();

  HeapObjects heap_;
  Claims& claims_;
  Pace pace_;
  Tier tier_of_exceptions_;
  std::uint32_t owner_by_borrower_;
  bool reads_ahead_;
  decltype(WalkRules::has_changed) has_changed_;
  std::deque<WalkedObject> objects_{1};
  std::vector<std::uint32_t> numbers_by_address_;  ///< a hash table
  std::deque<std::uint32_t> changed_;              ///< were expanded before another path to them was found
  std::map<std::pair<Address, Address>, Label> first_labels_;
  std::map<Address, std::uint64_t> walked_entries_;
  Visitor follower_;
  std::uint32_t referrer_ = kNoObject;
  bool is_first_expansion_ = false;
  std::uint64_t work_ = 0;
  bool was_stopped_ = false;
};

}  // namespace memprobe::heap

#pragma once

// A breadth-first walk from the program's variables. For each object it keeps the best path, and what all paths to it
// have in common. All of it needs the GIL.

#include <span>

#include "in_process/program/holders/objects.h"

namespace memprobe::guard {

/// Paths of an earlier tier are preferred, however long they are.
enum class Tier : std::uint8_t {
  users,
  roundabout,  ///< through a graph, an optimizer or an exception
  library_frames,
  libraries,
  unreached,
};

// Bits for what a path goes through.
inline constexpr std::uint8_t kThroughGraph = 1;
inline constexpr std::uint8_t kThroughException = 2;
/// No path leads to garbage, so this has all bits.
inline constexpr std::uint8_t kGarbage = UINT8_MAX;

inline constexpr std::uint32_t kNoObject = 0;
/// For `owner`: no path has been seen, as to garbage.
inline constexpr std::uint32_t kAnyOwner = UINT32_MAX;

struct WalkedObject {
  std::uintptr_t address;           ///< of a variable: its number
  std::uint32_t parent;             ///< for garbage, an object that refers to it
  std::uint32_t owner;              ///< the user's variable at which all paths start, where that is so
  std::uint32_t unseen_references;  ///< once it is expanded, and modulo 2^32
  ObjectKind kind;
  Tier tier;
  std::uint8_t through;  ///< what all paths go through
  bool is_namespace : 1;
  bool is_expanded : 1;
  bool is_queued : 1;
  bool has_weak_parent : 1;
  bool is_used : 1;  ///< other than as the base of a view
};

/// Returns the number of the variable's object.
std::uint32_t add_variable(std::uint32_t number, Tier tier, const Reference& value);
/// A module's dict, or a frame that is running. False if it is known. Of the user's, each entry must be a variable.
bool add_root(std::uintptr_t address, ObjectKind kind, Tier tier);

/// For an object that may be an unfinished expression's, unless it is known.
void add_temporary(std::uintptr_t address, ObjectKind kind);

/// Follows the paths of that tier and those before it. The last takes in all objects that the collector knows.
void walk_up_to(Tier tier);
/// Follows the user's paths by that many references more.
void walk_some_steps(int steps);
/// An object with more references than were seen has a holder that is not known. This draws the consequences.
void allow_for_unseen_references();

/// The first stands for none.
std::span<const WalkedObject> walked_objects();
/// Whether there were too many.
bool walk_was_stopped();
void forget_walked_objects();

}  // namespace memprobe::guard

#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

namespace memprobe {

/// All paths to a block have this in common. Where several fit, the first counts.
enum class HoldingKind : std::uint8_t {
  cycle,
  traceback,
  graph,
  view,
  plain,
  native,  ///< no Python object leads to it
};

inline constexpr std::array kHoldingNames{"cycle", "traceback", "graph", "view", "reference", "native"};

enum class StepKind : std::uint8_t {
  name,       ///< a variable
  nameless,   ///< an object of that type, which no variable leads to
  attribute,  ///< without the dot
  item,       ///< without the brackets
  // These two stand for all steps so far.
  cache,      ///< the function that an `lru_cache` wraps
  pack_hook,  ///< through which a graph holds itself
  remark,
};

/// Stands for a key or an attribute that is not known, or that may be a user's data.
inline constexpr const char* kAnyKey = "*";

struct PathStep {
  StepKind kind = StepKind::name;
  std::string text;
  std::uint32_t entries = 0;        ///< of an item's container, where that is known
  bool is_library_owned = false;    ///< for the name of a module, and for a cache
  bool is_of_library_call = false;  ///< for a local variable of a library's function
};

using HolderPath = std::vector<PathStep>;

/// What keeps memory alive.
struct Holder {
  HoldingKind kind = HoldingKind::plain;
  std::string path;                 ///< as a person would type it, with `[*]` for many entries
  std::string container;            ///< the start of that, by which two holders are the same; empty for native code
  std::uint32_t entries = 0;        ///< that it had when it was last looked at, where that is known
  double used_share = 1;            ///< of the storage of views
  std::string other_path;           ///< of a second one that holds much
  bool is_of_library_call = false;  ///< the path starts at a local variable of a library's function
  bool is_by_pack_hook = false;     ///< it is a cycle that Python's collector cannot see
};

}  // namespace memprobe

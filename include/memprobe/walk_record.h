#pragma once

// What a process tells the supervisor after a walk over its objects: a WalkRecord, its HoldingRecords, and then its
// IdleRecords. A text is sent as a 16-bit length and that many bytes.

#include <cstdint>

#include "memprobe/program.h"
#include "memprobe/role.h"

namespace memprobe {

/// A walk gives up beyond this many objects.
inline constexpr std::uint32_t kMostWalkedObjects = 20'000'000;

/// All paths to a block have this in common. Where several fit, the first counts.
enum class HoldingKind : std::uint8_t {
  cycle,
  traceback,
  graph,
  view,
  plain,
  native,  ///< no Python object leads to it
};

/// A bool that may be read from any byte.
class SentBool {
 public:
  SentBool(bool value = false) : byte_(value ? 1 : 0) {}
  operator bool() const { return byte_ != 0; }

 private:
  std::uint8_t byte_;
};

struct WalkRecord {
  ProgramMessage type = ProgramMessage::walk;
  std::uint32_t number = 0;      ///< from 1 on
  SentBool is_for_peak = false;  ///< else it is about growth, and leaves out the blocks that are young
  Space space = kHostSpace;      ///< whose peak called for it
  std::int64_t live_bytes = 0;   ///< there
  std::uint32_t holdings = 0;
  std::uint32_t idle_variables = 0;
};

/// The blocks of one site and role that are held in one way. The paths to a few of them follow, each as a count of
/// StepRecords and those.
struct HoldingRecord {
  std::uint32_t site = 0;
  HoldingKind kind = HoldingKind::plain;
  Role role = Role::other;
  SentBool is_settled = false;  ///< the walk accounted for the whole site
  std::uint8_t paths = 0;
  std::uint32_t variable = 0;  ///< the user's only one that leads to them, if that holds much; else 0
  std::int64_t site_bytes = 0;
  std::int64_t bytes = 0;
  std::int64_t used_bytes = 0;  ///< by their views
  std::int64_t blocks = 0;
};

enum class StepKind : std::uint8_t {
  name,       ///< a variable
  nameless,   ///< an object of that type, which no variable leads to
  attribute,  ///< without the dot
  item,       ///< without the brackets; `*` where the key is not known
};

/// Its text follows.
struct StepRecord {
  StepKind kind = StepKind::name;
  SentBool is_librarys = false;  ///< for the name of a module
  std::uint32_t entries = 0;     ///< of an item's container, where that is known
};

/// Four texts follow: the variable's name, its file and function, and the lines at which it is of no more use. The
/// first of those is the line that last used it.
struct IdleRecord {
  std::uint32_t variable = 0;
};

}  // namespace memprobe

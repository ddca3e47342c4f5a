#pragma once

// One look at a process: from its counted blocks to who holds them. It runs in a child of the supervisor.

#include <functional>
#include <optional>
#include <set>

#include "memprobe/heap.h"
#include "memprobe/live_block.h"
#include "supervisor/heap/walk.h"
#include "supervisor/verdict/growth/course.h"
#include "supervisor/verdict/holders/holders.h"
#include "supervisor/verdict/layers/modules.h"

namespace memprobe {

/// For a look at all that a process holds, in place of some counted blocks.
struct WholeLook {
  bool may_change = true;  ///< the process runs while it is read
  ResidentAccount kernel;  ///< as `heap_of` takes it
};

struct LookRequest {
  PythonPlace python;  ///< a whole look can find it
  std::uint64_t block_tables = 0;
  std::function<bool(const LiveBlock&)> is_wanted;
  /// A line that leaks may also make far more that each step frees. So younger blocks are left out, unless their site
  /// has no others.
  std::uint64_t made_by = UINT64_MAX;
  std::uint64_t young_after = UINT64_MAX;
  std::uint64_t new_block = 0;  ///< which its maker has not returned yet
  /// The walk goes on from the variables to all objects if they leave this much unexplained. A site counts for that
  /// only once it is far above what the last such walk could not explain.
  std::int64_t least_unexplained_bytes = 0;
  SiteBytes unexplained_before;
  /// For a peak or a test's rise: the values of unfinished expressions are part of it, and all of it is soon gone.
  bool is_of_a_moment = false;
  bool is_of_growth = false;  ///< so it asks which variable has a block, and not whether deleting that would free it
  bool wants_roles = false;
  std::int64_t least_variable_bytes = INT64_MAX;  ///< a variable that alone holds this much may be idle
  std::optional<WholeLook> whole;
  bool wants_models = false;
  OwnPackages own_packages;
};

/// The process may go on.
struct LookRelease {
  std::uint64_t objects = 0;  ///< so far, and at most those that the variables lead to
  std::vector<RoleRecord> roles;
};

enum class LookTrouble : std::uint8_t {
  none,
  not_permitted,
  no_python,
  no_interpreter,
  unknown_layout,
  no_memory,
  failed
};

struct LookResult {
  HoldingsBySite sites;
  std::vector<heap::OwnVariable> variables;  ///< a holding's number counts these from 1
  SiteBytes unexplained;                     ///< if it went on to all objects
  LookTrouble trouble = LookTrouble::none;
  std::string detail;
  std::optional<Heap> heap;  ///< of a whole look
  KnownModels models;
};

struct LookControl {
  /// Called once, before the end. It is empty for a process that does not wait.
  std::function<void(const LookRelease&)> release;
  /// Called often. The look stops when it returns false.
  heap::Pace keep_going;
};

LookResult look_at(const heap::MemoryImage& image, const LookRequest& request, const LookControl& control);

}  // namespace memprobe

#pragma once

// Makes one holder out of the paths that a process found to a sample of its blocks.

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "memprobe/holder.h"

namespace memprobe {

struct PathStep {
  StepKind kind = StepKind::name;
  std::string text;
  std::uint32_t entries = 0;
  bool is_librarys = false;  ///< for the name of a module
};

using HolderPath = std::vector<PathStep>;

/// One that is not read again before it is rebound or goes out of scope.
struct IdleVariable {
  std::string name;
  std::string file;
  std::string function;
  int last_line = 0;
  std::set<int> lines;  ///< on which that is so
};

struct Holding {
  HoldingKind kind = HoldingKind::plain;
  std::int64_t bytes = 0;
  std::int64_t used_bytes = 0;
  std::int64_t blocks = 0;
  std::vector<HolderPath> paths;
  std::optional<IdleVariable> idle;
  Role role = Role::other;
};

using Holdings = std::vector<Holding>;

struct SiteHoldings {
  std::int64_t bytes = 0;
  bool is_settled = false;
  Holdings holdings;

  /// All of them if none had that role, which may have become known only later.
  [[nodiscard]] SiteHoldings in_role(Role role) const;
  /// In the same proportions, for when the site has that many bytes.
  [[nodiscard]] Holdings scaled_to(std::int64_t site_bytes) const;
};

struct Walk {
  std::uint32_t number = 0;
  bool is_for_peak = false;
  std::int64_t live_bytes = 0;
  std::map<std::uint32_t, SiteHoldings> sites;
  std::uint8_t space = 0;
};

/// What the walks of one process found.
class HoldingHistory {
 public:
  void add(const Walk& walk);

  /// For a moment by which that many walks had begun: the last of them that settled the site, else the first later one,
  /// else the latest that saw it. Null if none did.
  [[nodiscard]] const SiteHoldings* of(std::uint32_t site, std::uint32_t walks = UINT32_MAX) const;

 private:
  std::map<std::uint32_t, std::vector<std::pair<std::uint32_t, SiteHoldings>>> by_site_;
};

/// The one with the most bytes, if any is known.
std::optional<Holder> holder_of(const Holdings& holdings);

}  // namespace memprobe

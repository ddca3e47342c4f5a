#pragma once

// Makes one holder out of the paths that were found to a sample of its blocks.

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "memprobe/holder.h"
#include "memprobe/role.h"

namespace memprobe {

/// One that is not read again before it is rebound or goes out of scope.
struct IdleVariable {
  std::string name;
  std::string file;
  std::string function;
  int line = 0;             ///< after which it can be deleted
  std::set<int> lines;      ///< on which it would then be gone
  bool is_before = false;   ///< it is to be deleted before `line` instead
  bool needs_none = false;  ///< it must be set to None, as it may be unbound there
};

struct Holding {
  HoldingKind kind = HoldingKind::plain;
  std::int64_t bytes = 0;
  std::int64_t used_bytes = 0;
  std::int64_t blocks = 0;
  std::vector<HolderPath> paths;
  Role role = Role::other;
  std::uint32_t variable = 0;  ///< the number of the user's only one that leads to them, if that holds much; else 0
  bool has_other_variables = false;  ///< beside that one, after all; only in a look for growth
  bool is_young = false;             ///< no block of its site had lived for long
  /// It is pinned, which PyTorch keeps anyway; or it is a view that has been written to, which a clone might have
  /// missed.
  bool allows_no_saving = false;
};

using Holdings = std::vector<Holding>;

struct SiteHoldings {
  std::int64_t bytes = 0;
  bool is_settled = false;
  Holdings holdings;
  Elements largest_array;

  /// All of them if none had that role, which may have become known only later.
  [[nodiscard]] SiteHoldings in_role(Role role) const;
  /// In the same proportions, for when the site has that many bytes.
  [[nodiscard]] Holdings scaled_to(std::int64_t site_bytes) const;
};

using HoldingsBySite = std::map<std::uint32_t, SiteHoldings>;

/// What the looks at one process found.
class HoldingHistory {
 public:
  /// `pause` is the number of the pause that the look was made at, or of the next.
  void add(std::uint32_t pause, const HoldingsBySite& sites);

  /// For a moment by which that many pauses had begun: the last look that settled the site, else the first later one,
  /// else the latest that saw it. Null if none did.
  [[nodiscard]] const SiteHoldings* of(std::uint32_t site, std::uint32_t pauses = UINT32_MAX) const;
  [[nodiscard]] bool has_settled(std::uint32_t site) const;

  /// For a forked process, whose later sites are not its parent's.
  void keep_sites_below(std::uint32_t count) { by_site_.erase(by_site_.lower_bound(count), by_site_.end()); }
  [[nodiscard]] std::set<std::uint32_t> variables() const;

 private:
  std::map<std::uint32_t, std::vector<std::pair<std::uint32_t, SiteHoldings>>> by_site_;
};

/// The one with the most bytes, if any is known.
std::optional<Holder> holder_of(const Holdings& holdings);
/// The one that has nearly all of that many bytes, or the two that do. Its path goes only as far as that holds.
std::optional<Holder> holder_of_all(const Holdings& holdings, std::int64_t bytes);

/// Its path goes as far as nearly all of the bytes take it, and if it `ends_at_entries` no further than the first
/// `[*]`.
Holder common_holder(const Holdings& holdings, bool ends_at_entries);
/// As a person would type it.
std::string typed_path(const HolderPath& path);

/// The path up to its first step that stands for many.
std::string start_of_container(const HolderPath& path);

/// Its path, which for a cycle says that it is one.
std::string describe_holder(const Holder& holder);

/// What would free what it holds, or nothing.
std::string advice_for(const Holder& holder);

struct HolderShare {
  double share = 0;
  Holdings holdings;
};

/// Parts them by their holders, the largest first. One with a small share goes with that.
std::vector<HolderShare> by_holder(const Holdings& holdings);

}  // namespace memprobe

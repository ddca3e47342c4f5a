#pragma once

#include <optional>
#include <string>
#include <vector>

#include "fleet/fleet.h"

namespace memprobe {

/// A result or a platform fact on which two sides disagree.
struct Difference {
  std::string name;
  std::string here;
  std::string there;
};

/// Hosts whose results all agree.
struct HostGroup {
  Words hosts;
  std::size_t results = 0;
  std::size_t failing = 0;
  std::vector<Difference> differences;  ///< from the largest group
  std::vector<Difference> facts;        ///< with values that no host of the largest group has

  // Against the baseline.
  std::vector<Difference> new_failures;
  std::vector<Difference> fixed;
  std::vector<Difference> missing;  ///< the baseline checked them, and these hosts did not
};

struct Comparison {
  std::vector<HostGroup> groups;  ///< the largest first
  bool has_baseline = false;
  Words problems;

  [[nodiscard]] bool has_regressions() const;
  [[nodiscard]] int exit_code() const;
};

/// Throws UsageError. `baseline` is empty for none.
Comparison compare_reports(const Words& paths, const std::string& baseline);

}  // namespace memprobe

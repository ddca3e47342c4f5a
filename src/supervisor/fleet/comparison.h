#pragma once

#include <optional>
#include <string>
#include <vector>

#include "supervisor/fleet/fleet.h"

namespace memprobe {

/// A result or a platform fact on which two sides disagree.
struct Difference {
  std::string name;
  std::string here;
  std::string there;
  std::string message;  ///< of a finding or a reason, on one of these hosts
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
  std::vector<Difference> missing;  ///< the baseline checked them, and these hosts did not, or with fewer checks
};

struct CompareOptions {
  std::string baseline;  ///< empty for none
  Words hosts;           ///< those that must have reported
  std::size_t host_count = 0;
  bool strict = false;
};

struct Comparison {
  std::vector<HostGroup> groups;  ///< the largest first
  bool has_baseline = false;
  bool strict = false;
  Words problems;     ///< reports, or pieces of them, that could not be read
  Words passed_over;  ///< files that are no report and hide none
  Words missing_hosts;
  std::size_t missing_host_count = 0;
  Words remarks;
  Words shared_failures;          ///< the ids that fail on every host
  std::size_t shared_errors = 0;  ///< how many no host could check
  bool nothing_checked = false;   ///< no result of any host is a pass or a fail
  bool has_unchecked = false;     ///< some result is neither

  [[nodiscard]] bool has_regressions() const;
  [[nodiscard]] int exit_code() const;
};

/// Throws UsageError.
Comparison compare_reports(const Words& paths, const CompareOptions& options);

}  // namespace memprobe

#pragma once

#include <array>
#include <cstdint>

#include "memprobe/report.h"

namespace memprobe {

/// How many results have each status, and what that makes of the run.
class Tally {
 public:
  explicit Tally(const Report& report) {
    for (const Result& result : report.results) {
      ++counts_.at(static_cast<std::size_t>(result.status));
      unchecked_under_strict_ +=
          result.strict && (result.status == Status::skip || result.status == Status::rejected) ? 1 : 0;
      has_unanswered_card_ = has_unanswered_card_ || (result.simulated && result.status == Status::rejected);
      cases_ +=
          result.cases.value_or(result.findings.empty() || result.findings[0].program ? 1 : result.findings[0].count);
    }
  }

  [[nodiscard]] std::uint64_t count(Status status) const { return counts_.at(static_cast<std::size_t>(status)); }
  /// More than the results when a sweep has folded some.
  [[nodiscard]] std::uint64_t cases() const { return cases_; }

  /// The skipped and rejected results that `--strict` does not accept.
  [[nodiscard]] std::uint64_t unchecked_under_strict() const { return unchecked_under_strict_; }

  /// A run in which nothing passed is never green.
  [[nodiscard]] Status status() const {
    if (count(Status::fail) != 0) return Status::fail;
    if (has_unanswered_card_) return Status::error;
    return count(Status::error) + unchecked_under_strict_ == 0 && count(Status::pass) != 0 ? Status::pass
                                                                                           : Status::error;
  }

  [[nodiscard]] int exit_code() const {
    if (status() == Status::pass) return 0;
    return status() == Status::fail ? 1 : 3;
  }

 private:
  std::array<std::uint64_t, 5> counts_{};
  std::uint64_t cases_ = 0;
  std::uint64_t unchecked_under_strict_ = 0;
  bool has_unanswered_card_ = false;
};

}  // namespace memprobe

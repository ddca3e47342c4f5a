#pragma once

#include <algorithm>
#include <optional>

#include "supervisor/process/process.h"

namespace memprobe {

/// Shares out the time of `--minutes`. What one operator leaves unused goes to those after it.
class HuntClock {
 public:
  explicit HuntClock(std::optional<double> minutes)
      : end_(minutes ? std::optional(seconds_from_now(60 * *minutes)) : std::nullopt) {}

  void add_operator() { ++operators_left_; }

  /// The seconds for the next operator, when that many run side by side. None without a limit.
  std::optional<double> take_share(std::size_t lanes) {
    const double share = std::min(static_cast<double>(lanes) / static_cast<double>(operators_left_--), 1.0);
    return end_ ? std::optional(-seconds_since(*end_) * share) : std::nullopt;
  }

  [[nodiscard]] Clock::time_point end() const { return end_.value_or(Clock::time_point::max()); }

 private:
  std::optional<Clock::time_point> end_;
  std::size_t operators_left_ = 0;
};

}  // namespace memprobe

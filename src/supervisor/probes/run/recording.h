#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/text.h"

namespace memprobe {

/// The operator calls of a program, from what record.py wrote in all its processes.
class Recording {
 public:
  /// A line that a killed process left unfinished is passed over.
  explicit Recording(std::string_view lines);

  /// The Python of the first process that recorded.
  [[nodiscard]] const std::string& python() const { return python_; }

  struct PlanText {
    std::string text;
    std::size_t calls = 0;
    Words notes;  ///< on what was left out
  };
  /// It is at most half of what a plan may be.
  [[nodiscard]] PlanText plan() const;

  /// The `op` lines that a fault in the operator may be due to, the likeliest first.
  [[nodiscard]] std::vector<Words> lines_of(const std::string& operator_name) const;

 private:
  [[nodiscard]] Words line_for(const Words& call) const;

  std::string python_;
  std::vector<Words> calls_;  ///< one that was taken back is empty
  std::vector<Words> suspects_;
  std::map<std::string, Words> libraries_;  ///< by namespace
  std::map<std::string, Words> left_out_;   ///< operators, by reason
};

}  // namespace memprobe

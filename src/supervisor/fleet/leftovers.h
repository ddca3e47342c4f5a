#pragma once

#include <set>
#include <string>
#include <string_view>

namespace memprobe {

/// Looks through the text that lies between reports for what may be part of one. It knows no prefix and no encoding:
/// it goes by the words that only a report has, and by bytes that no text has.
class Leftovers {
 public:
  /// `is_json` is for a whole object that is no report. Another program's may have a schema too.
  void add(std::string_view text, std::size_t line, bool is_json = false);

  [[nodiscard]] bool may_hold_a_report() const { return first_line_ != 0; }
  [[nodiscard]] bool is_binary() const { return binary_; }
  /// Those that the pieces name.
  [[nodiscard]] const std::set<std::string>& hosts() const { return hosts_; }
  /// What was passed over, starting with its line number.
  [[nodiscard]] std::string describe() const;

 private:
  std::size_t first_line_ = 0;
  bool binary_ = false;
  std::set<std::string> hosts_;
};

}  // namespace memprobe

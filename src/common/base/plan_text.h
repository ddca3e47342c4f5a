#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common/base/text.h"

namespace memprobe {

inline constexpr std::size_t kMaxPlanBytes = std::size_t{16} << 20U;

struct PlanLine {
  int number = 0;  ///< of the line that it starts on
  Words words;     ///< without the leading `memprobe`
};

/// Splits a plan into command lines, by a shell's rules for quotes, `\` and `#` but with no expansion of any kind.
/// It may be UTF-8 or UTF-16, with any line ends. Throws a UsageError that starts with `name` and the line.
std::vector<PlanLine> parse_plan(std::string_view bytes, const std::string& name);

/// Drops a byte order mark, and converts UTF-16 to UTF-8. Throws UsageError.
std::string decode_text(std::string_view bytes);
bool is_utf16(std::string_view first_bytes);

}  // namespace memprobe

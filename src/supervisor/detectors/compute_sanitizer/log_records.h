#pragma once

// The records of a compute-sanitizer log, and the stacks in them.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/text.h"
#include "memprobe/finding.h"

namespace memprobe::sanitizer {

/// Starts every line. A line with nothing else ends a record.
inline constexpr std::string_view kPrefix = "=========";

/// A headline and its indented details, without the prefix.
struct Record {
  std::string headline;
  Words details;
};

/// Lines without the prefix go to `unexplained`.
std::vector<Record> records_of(std::string_view text, std::string& unexplained);

struct RecordStacks {
  Stack native;  ///< the kernel's frames, and then those of its launch
  Stack python;
};
RecordStacks stacks_of(const Record& record);

inline bool has(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }
/// Empty when the text has no such marker.
std::string_view after(std::string_view text, std::string_view marker);
/// The number that follows `marker`: decimal with thousands commas, or hexadecimal.
std::optional<std::int64_t> number_after(std::string_view text, std::string_view marker);

}  // namespace memprobe::sanitizer

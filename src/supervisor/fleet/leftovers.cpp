#include "supervisor/fleet/leftovers.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "common/base/text.h"

namespace memprobe {
namespace {

/// One is in every platform, one in every result, and one in every finding of a report that was written as text.
constexpr std::array<std::string_view, 3> kReportWords{"page_bytes", "expected_findings", "again: memprobe "};
constexpr std::size_t kMaxNamedHosts = 20;

/// What follows a quoted key and its colon, however the quotes were escaped. Empty when the text has no such key.
std::string_view value_of(std::string_view text, std::string_view key) {
  constexpr std::string_view kQuotes = "\"'\\";
  for (auto at = text.find(key); at != std::string_view::npos; at = text.find(key, at + 1)) {
    const auto colon = text.find_first_not_of(kQuotes, at + key.size());
    if (at == 0 || kQuotes.find(text[at - 1]) == std::string_view::npos || colon == std::string_view::npos ||
        text[colon] != ':')
      continue;
    const std::string_view value = text.substr(std::min(text.find_first_not_of(" \"'\\", colon + 1), text.size()));
    return value.substr(0, value.find_first_of(kQuotes));
  }
  return {};
}

}  // namespace

void Leftovers::add(std::string_view text, std::size_t line, bool is_json) {
  const bool binary = text.find('\0') != std::string_view::npos;
  const std::string_view schema = is_json ? "" : value_of(text, "schema");
  const bool of_a_report = (!schema.empty() && std::isdigit(static_cast<unsigned char>(schema[0])) != 0) ||
                           std::any_of(kReportWords.begin(), kReportWords.end(),
                                       [&](auto word) { return text.find(word) != std::string_view::npos; });
  binary_ = binary_ || binary;
  if (first_line_ == 0 && (binary || of_a_report)) first_line_ = line;
  const std::string_view host = first_line_ == 0 || (is_json && !of_a_report) ? "" : value_of(text, "host");
  if (!host.empty() && hosts_.size() < kMaxNamedHosts) hosts_.emplace(abbreviate(host, 100));
}

std::string Leftovers::describe() const {
  if (binary_)
    return fmt::format(
        "{}: bytes that are not text were passed over; if they are a report, unpack it or save it as a file of its own",
        first_line_);
  return fmt::format(
      "{}: part of a report{} was passed over; it must be JSON, with nothing before each line but the label of srun or "
      "pdsh",
      first_line_, hosts_.empty() ? "" : " of " + join({hosts_.begin(), hosts_.end()}, ", "));
}

}  // namespace memprobe

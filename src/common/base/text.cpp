#include "common/base/text.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cctype>
#include <numeric>

#include "common/base/errors.h"

namespace memprobe {
namespace {

/// Swapping two neighbours, the commonest slip, counts as one edit.
std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  std::vector<std::size_t> last = row;
  std::vector<std::size_t> before_last = row;
  for (std::size_t i = 1; i <= a.size(); ++i) {
    before_last.swap(last);
    last.swap(row);
    row[0] = i;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      row[j] = std::min({last[j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1), last[j] + 1, row[j - 1] + 1});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
        row[j] = std::min(row[j], before_last[j - 2] + 1);
    }
  }
  return row.back();
}

/// The length of the printable UTF-8 character that `text` starts with, or 0.
std::size_t printable_length(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text[0]);
  if (lead < 0x80) return lead >= 0x20 && lead != 0x7f ? 1 : 0;
  const auto length = static_cast<std::size_t>(std::countl_one(lead));
  if (length < 2 || length > 4 || length > text.size()) return 0;
  std::uint32_t code = lead & (0x7fU >> length);
  for (const char next : text.substr(1, length - 1)) {
    if ((next & 0xc0) != 0x80) return 0;
    code = code << 6U | (static_cast<unsigned char>(next) & 0x3fU);
  }
  constexpr std::array<std::uint32_t, 5> kLeast{0, 0, 0xa0, 0x800, 0x10000};
  const bool surrogate = code >= 0xd800 && code < 0xe000;
  return code >= kLeast.at(length) && code <= 0x10ffff && !surrogate && (code | 1U) != 0xffff ? length : 0;
}

/// Every shell has printf, where only some know `$'...'`. A shell drops the line ends that a command's output ends in,
/// so those stay as they are.
std::string word_by_printf(std::string_view word) {
  const std::string_view line_ends = word.substr(word.find_last_not_of('\n') + 1);
  word.remove_suffix(line_ends.size());
  std::string format;
  for (const char c : word) {
    const auto byte = static_cast<unsigned char>(c);
    const bool plain =
        byte >= ' ' && byte <= '~' && c != '%' && c != '\\' && c != '\'' && (c != '-' || !format.empty());
    format += plain ? std::string(1, c) : fmt::format("\\{:03o}", byte);
  }
  return fmt::format("\"$(printf '{}')\"", format) + (line_ends.empty() ? "" : fmt::format("'{}'", line_ends));
}

std::string shell_word(const std::string& word) {
  // A plan reads a no-break space and a byte order mark as blanks.
  if (printable(word) != word || word.find("\xc2\xa0") != std::string::npos ||
      word.find("\xef\xbb\xbf") != std::string::npos)
    return word_by_printf(word);
  const auto plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view("_@%+=:,./-").find(static_cast<char>(c)) != std::string_view::npos;
  };
  if (!word.empty() && std::all_of(word.begin(), word.end(), plain)) return word;
  return "'" + replaced(word, "'", "'\\''") + "'";
}

}  // namespace

std::string_view trim(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  const auto first = text.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpace) - first + 1);
}

std::string lowercase(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return lower;
}

std::string_view unquoted(std::string_view text) {
  const bool quoted = text.size() >= 2 && (text[0] == '\'' || text[0] == '"') && text.back() == text[0];
  return quoted ? text.substr(1, text.size() - 2) : text;
}

std::string replaced(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (auto at = text.find(from); at != std::string_view::npos; at = text.find(from)) {
    result.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  return result.append(text);
}

std::string join(const Words& words, std::string_view separator) {
  return fmt::format("{}", fmt::join(words, separator));
}

std::string first_few(const Words& words, std::size_t most) {
  const auto shown = static_cast<std::ptrdiff_t>(std::min(words.size(), most));
  return join({words.begin(), words.begin() + shown}, ", ") +
         (words.size() > most ? fmt::format(" and {} more", words.size() - most) : "");
}

Words split(std::string_view text, char separator) {
  Words pieces;
  for (;;) {
    const auto end = text.find(separator);
    pieces.emplace_back(trim(text.substr(0, end)));
    if (end == std::string_view::npos) return pieces;
    text.remove_prefix(end + 1);
  }
}

Words split_outside_brackets(std::string_view text) {
  Words pieces;
  std::string closers;
  std::size_t start = 0;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '(' || c == '[') {
      closers += c == '(' ? ')' : ']';
    } else if (c == ')' || c == ']') {
      if (!closers.ends_with(c)) throw UsageError(fmt::format("stray '{}' in {}", c, quote(text)));
      closers.pop_back();
    } else if (c == ',' && closers.empty()) {
      pieces.emplace_back(trim(text.substr(start, i - start)));
      start = i + 1;
    }
  }
  if (!closers.empty()) throw UsageError(fmt::format("missing '{}' in {}", closers.back(), quote(text)));
  pieces.emplace_back(trim(text.substr(start)));
  return pieces;
}

std::string abbreviate(std::string_view text, std::size_t max_length) {
  if (text.size() <= max_length) return std::string(text);
  std::size_t end = max_length;
  while (end > 0 && (text[end] & 0xc0) == 0x80) --end;
  return std::string(text.substr(0, end)) + "...";
}

std::string quote(std::string_view text) { return "'" + printable(abbreviate(text, 200)) + "'"; }

std::string shell_command(const Words& words) {
  Words quoted;
  for (const auto& word : words) quoted.push_back(shell_word(word));
  return join(quoted, " ");
}

std::string printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const std::size_t length = printable_length(text);
    if (length == 0) shown += fmt::format("\\x{:02x}", static_cast<unsigned char>(text[0]));
    shown += text.substr(0, length);
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return shown;
}

bool matches_any(std::string_view patterns, const std::string& text) {
  const Words each = split(patterns, ' ');
  return std::any_of(each.begin(), each.end(),
                     [&](const auto& pattern) { return fnmatch(pattern.c_str(), text.c_str(), 0) == 0; });
}

Words near_matches(std::string_view text, const Words& candidates, std::size_t most) {
  const std::string wanted = lowercase(text.substr(0, 200));
  const std::size_t reach = std::clamp<std::size_t>(wanted.size() / 3, 2, 3);
  std::vector<std::pair<std::size_t, std::string>> ranked;
  for (const auto& candidate : candidates) {
    const std::string lower = lowercase(candidate);
    std::size_t distance = edit_distance(wanted, lower);
    if (wanted.size() >= 3 && lower.starts_with(wanted)) distance = std::min(distance, reach);
    if (distance <= reach) ranked.emplace_back(distance, candidate);
  }
  std::sort(ranked.begin(), ranked.end());
  ranked.erase(std::unique(ranked.begin(), ranked.end()), ranked.end());
  Words best;
  for (std::size_t i = 0; i < std::min(most, ranked.size()); ++i) best.push_back(ranked[i].second);
  return best;
}

std::string counted(std::uint64_t count, std::string_view singular, std::string_view plural) {
  if (count == 1) return fmt::format("1 {}", singular);
  return plural.empty() ? fmt::format("{} {}s", count, singular) : fmt::format("{} {}", count, plural);
}

std::uint64_t stable_hash(std::string_view text) {
  std::uint64_t hash = 0xcbf29ce484222325;  // FNV-1a
  for (const char c : text) hash = (hash ^ static_cast<unsigned char>(c)) * 0x100000001b3;
  return hash;
}

}  // namespace memprobe

#include "common/base/numbers.h"

#include <fmt/format.h>

#include <array>
#include <charconv>
#include <cmath>
#include <unordered_set>

#include "common/base/errors.h"
#include "common/base/text.h"

namespace memprobe {
namespace {

constexpr std::array<std::string_view, 7> kUnits{"", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
constexpr std::string_view kSizeHelp = "write a whole number of bytes, such as 4096, 0x1000, 4KiB or 1.5G";

template <typename T, typename... Base>
std::optional<T> read_whole(std::string_view text, Base... base) {
  T value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, base...);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return value;
}

std::optional<double> read_real(std::string_view text) {
  if (text.starts_with('+') && !text.substr(1).starts_with('-')) text.remove_prefix(1);
  return read_whole<double>(text);
}

std::optional<Number> read_complex(std::string_view text) {
  if (!text.ends_with('j')) return std::nullopt;
  text.remove_suffix(1);
  if (const auto imag = read_real(text)) return Number{0, *imag, std::nullopt};
  for (auto sign = text.find_first_of("+-", 1); sign != std::string_view::npos;
       sign = text.find_first_of("+-", sign + 1)) {
    const auto real = read_real(text.substr(0, sign));
    const auto imag = read_real(text.substr(sign));
    if (real && imag) return Number{*real, *imag, std::nullopt};
  }
  return std::nullopt;
}

std::optional<unsigned> unit_shift(std::string_view unit) {
  if (unit.empty() || unit == "b" || unit == "byte" || unit == "bytes") return 0;
  const auto power = std::string_view("kmgtpe").find(unit[0]);
  const auto rest = unit.substr(1);
  if (power == std::string_view::npos || !(rest.empty() || rest == "b" || rest == "ib" || rest == "i")) {
    return std::nullopt;
  }
  return 10 * (power + 1);
}

/// 0.`digits` times 2^shift, by doubling the decimal fraction, which loses nothing. None unless that is whole.
std::optional<std::uint64_t> scaled_fraction(std::string digits, unsigned shift) {
  std::uint64_t whole = 0;
  for (unsigned i = 0; i < shift; ++i) {
    int carry = 0;
    for (auto digit = digits.rbegin(); digit != digits.rend(); ++digit) {
      const int doubled = (*digit - '0') * 2 + carry;
      *digit = static_cast<char>('0' + doubled % 10);
      carry = doubled / 10;
    }
    whole = whole * 2 + static_cast<std::uint64_t>(carry);
  }
  if (digits.find_first_not_of('0') != std::string::npos) return std::nullopt;
  return whole;
}

}  // namespace

std::optional<std::int64_t> read_integer(std::string_view text) {
  text = trim(text);
  const bool negative = text.starts_with('-');
  if (negative || text.starts_with('+')) text.remove_prefix(1);
  const bool hex = text.starts_with("0x") || text.starts_with("0X");
  const auto magnitude = read_whole<std::uint64_t>(text.substr(hex ? 2 : 0), hex ? 16 : 10);
  if (!magnitude || *magnitude > std::uint64_t{INT64_MAX} + (negative ? 1 : 0)) return std::nullopt;
  return static_cast<std::int64_t>(negative ? 0 - *magnitude : *magnitude);
}

std::int64_t parse_integer(std::string_view text, std::int64_t least, std::int64_t most) {
  const auto value = read_integer(text);
  if (value && *value >= least && *value <= most) return *value;
  std::string range = "that fits 64 bits";
  if (least != INT64_MIN) range = fmt::format("of at least {}", least);
  if (most != INT64_MAX) range = fmt::format("from {} to {}", least, most);
  throw UsageError(fmt::format("{} is not a whole number {}", quote(text), range));
}

std::optional<Number> read_number(std::string_view text) {
  const std::string lower = lowercase(trim(text));
  if (lower == "true" || lower == "false") return Number::of_integer(lower == "true" ? 1 : 0);
  if (const auto integer = read_integer(lower)) return Number::of_integer(*integer);
  if (const auto real = read_real(lower)) return Number::of_real(*real);
  return read_complex(lower);
}

double parse_real(std::string_view text) {
  if (const auto real = read_real(trim(text))) return *real;
  throw UsageError(quote(text) + " is not a number");
}

double parse_positive_real(std::string_view text) {
  const auto real = read_real(trim(text));
  if (!real || !std::isfinite(*real) || *real <= 0) throw UsageError(quote(text) + " is not a number above 0");
  return *real;
}

double parse_seconds(std::string_view text, double plain_seconds) {
  const std::string time = lowercase(trim(text));
  const std::size_t end = time.find_last_of("0123456789.") + 1;
  const auto real = read_real(time.substr(0, end));
  for (const auto& [unit, seconds] : {std::pair("", plain_seconds),
                                      {"ms", 0.001},
                                      {"s", 1},
                                      {"sec", 1},
                                      {"m", 60},
                                      {"min", 60},
                                      {"h", 3600},
                                      {"d", 86'400}}) {
    if (real && *real > 0 && std::isfinite(*real * seconds) && trim(time.substr(end)) == unit) return *real * seconds;
  }
  throw UsageError(quote(text) + " is not a time above 0, such as 90, 500ms, 10s, 5m or 2h");
}

std::string format_number(const Number& number) {
  if (number.exact) return std::to_string(*number.exact);
  if (number.imag != 0) return fmt::format("{}{:+}j", number.real, number.imag);
  const std::string text = fmt::format("{}", number.real);
  return read_integer(text) ? text + ".0" : text;
}

std::int64_t parse_size(std::string_view text) {
  const auto refuse = [&](std::string_view why) {
    return UsageError(fmt::format("{} {}; {}", quote(text), why, kSizeHelp));
  };
  const std::string lower = lowercase(trim(text));
  if (lower.starts_with('-')) throw refuse("is negative");
  const bool hex = lower.starts_with("0x");
  const std::string_view body = std::string_view(lower).substr(hex ? 2 : 0);
  const std::string_view digits = body.substr(0, body.find_first_not_of(hex ? "0123456789abcdef" : "0123456789."));
  const auto shift = unit_shift(trim(body.substr(digits.size())));
  const Words pieces = split(digits, '.');
  if (!shift || pieces.size() > 2 || pieces.back().empty()) throw refuse("is not a size");

  const auto whole = read_whole<std::uint64_t>("0" + pieces[0], hex ? 16 : 10);
  const auto fraction = scaled_fraction(pieces.size() == 2 ? pieces[1] : "", *shift);
  if (!fraction) throw refuse("is not a whole number of bytes");
  if (!whole || *whole > (std::uint64_t{INT64_MAX} >> *shift)) throw refuse("is too large");
  return static_cast<std::int64_t>((*whole << *shift) + *fraction);
}

std::string format_size(std::uint64_t bytes) {
  std::size_t unit = 0;
  for (; bytes != 0 && bytes % 1024 == 0; bytes /= 1024) ++unit;
  return fmt::format("{}{}", bytes, kUnits.at(unit));
}

std::string roughly_size(double bytes) {
  const std::array units{"bytes", "KiB", "MiB", "GiB", "TiB"};
  std::size_t unit = 0;
  for (bytes = std::max(bytes, 0.0); bytes >= 1024 && unit + 1 < units.size(); ++unit) bytes /= 1024;
  return fmt::format("{:.{}f} {}", bytes, unit == 0 || bytes >= 99.95 ? 0 : (bytes >= 9.995 ? 1 : 2), units.at(unit));
}

std::string describe_size(std::uint64_t bytes) {
  if (bytes < kMiB) return counted(bytes, "byte");
  auto scaled = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; scaled >= 1024; ++unit) scaled /= 1024;
  return fmt::format("{:.4g} {}", scaled, kUnits.at(unit));
}

void refuse_digit_groups(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789";
  for (auto comma = text.find(",0", 1); comma != std::string_view::npos; comma = text.find(",0", comma + 1)) {
    const std::string_view group = text.substr(comma + 1, text.find_first_not_of(kDigits, comma + 1) - comma - 1);
    if (group.size() != 3 || kDigits.find(text[comma - 1]) == std::string_view::npos) continue;
    throw UsageError(fmt::format(
        "in {}, the comma before {} looks like a thousands separator, but a comma separates the items of a list; "
        "write the number without commas, or the item without its leading zero",
        quote(text), group));
  }
}

std::vector<std::int64_t> parse_list(std::string_view text,
                                     const std::function<std::int64_t(std::string_view)>& parse_item,
                                     const std::function<std::int64_t(std::int64_t)>& next) {
  refuse_digit_groups(text);
  std::vector<std::int64_t> values;
  std::unordered_set<std::int64_t> seen;
  std::size_t written = 0;
  for (const std::string& item : split(text, ',')) {
    const auto dots = item.find("..");
    const std::int64_t first = parse_item(item.substr(0, dots));
    const std::int64_t last = dots == std::string::npos ? first : parse_item(item.substr(dots + 2));
    if (last < first) throw UsageError(fmt::format("the range {} runs backwards", quote(item)));
    for (std::int64_t value = first;; value = next(value)) {
      if (++written > kMaxListLength) throw UsageError(fmt::format("a list holds at most {} values", kMaxListLength));
      if (seen.insert(value).second) values.push_back(value);
      if (value >= last) break;
    }
  }
  return values;
}

std::uint64_t saturating_add(std::uint64_t a, std::uint64_t b) {
  std::uint64_t sum = 0;
  return __builtin_add_overflow(a, b, &sum) ? UINT64_MAX : sum;
}

std::uint64_t saturating_multiply(std::uint64_t a, std::uint64_t b) {
  std::uint64_t product = 0;
  return __builtin_mul_overflow(a, b, &product) ? UINT64_MAX : product;
}

}  // namespace memprobe

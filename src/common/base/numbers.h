#pragma once

// Numbers, sizes and lists as users write them. Every `parse_` function throws a UsageError that says what it accepts.

#include <concepts>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "memprobe/tensor.h"

namespace memprobe {

inline constexpr std::size_t kMaxListLength = 100'000;
inline constexpr std::uint64_t kMiB = 1U << 20U;

/// Decimal or `0x` hexadecimal, with an optional sign. Leading zeros mean nothing.
std::optional<std::int64_t> read_integer(std::string_view text);
std::int64_t parse_integer(std::string_view text, std::int64_t least = INT64_MIN, std::int64_t most = INT64_MAX);

/// An integer, a real (`nan` and `inf` too), a complex number (`1+2j`), `true` or `false`.
std::optional<Number> read_number(std::string_view text);
double parse_real(std::string_view text);
double parse_positive_real(std::string_view text);
/// `10s`, `500ms`, `5m`, `2h` or `1d`, in seconds. A number without a unit counts `plain_seconds` each.
double parse_seconds(std::string_view text, double plain_seconds = 1);
/// The shortest text that reads back as the same number, and as an integer only if it is one.
std::string format_number(const Number& number);

/// `4096`, `0x1000`, `4k`, `4 KiB`, `1.5G`. Units are powers of 1024. The result fits an int64.
std::int64_t parse_size(std::string_view text);
/// A size for a command line: exact, with a unit where one divides it.
std::string format_size(std::uint64_t bytes);
/// A size for a sentence: "256 bytes", "1.5 MiB".
std::string describe_size(std::uint64_t bytes);

/// An estimate, to two or three digits: "793 KiB".
std::string roughly_size(double bytes);
std::string roughly_size(std::integral auto bytes) { return roughly_size(static_cast<double>(bytes)); }

/// A comma parts the items of a list, so `1,048,576` would be three numbers. This throws a UsageError where a group
/// such as `048` shows that it was meant as one.
void refuse_digit_groups(std::string_view text);

/// Comma-separated items and closed ranges (`1..64`), in order and without repeats.
/// `next` steps through a range.
std::vector<std::int64_t> parse_list(
    std::string_view text, const std::function<std::int64_t(std::string_view)>& parse_item,
    const std::function<std::int64_t(std::int64_t)>& next = [](std::int64_t value) { return value + 1; });

/// Arithmetic on sizes that sticks at UINT64_MAX instead of wrapping.
std::uint64_t saturating_add(std::uint64_t a, std::uint64_t b);
std::uint64_t saturating_multiply(std::uint64_t a, std::uint64_t b);

}  // namespace memprobe

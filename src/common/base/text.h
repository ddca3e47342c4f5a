#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace memprobe {

using Words = std::vector<std::string>;

std::string_view trim(std::string_view text);
std::string lowercase(std::string_view text);
/// Without the pair of single or double quotes around it, if it has one.
std::string_view unquoted(std::string_view text);
/// With every `from`, which may not be empty, changed to `to`.
std::string replaced(std::string_view text, std::string_view from, std::string_view to);
std::string join(const Words& words, std::string_view separator);

/// "a, b and 3 more".
std::string first_few(const Words& words, std::size_t most);

/// Splits at every separator and trims the pieces. An empty text is one empty piece.
Words split(std::string_view text, char separator);

/// Like `split` at commas, but leaves alone what stands in brackets or parentheses.
/// Throws UsageError when they do not balance.
Words split_outside_brackets(std::string_view text);

/// Cuts a long text short, with "..." to show it.
std::string abbreviate(std::string_view text, std::size_t max_length);

/// The user's text in quotes, cut short, for a message.
std::string quote(std::string_view text);

/// A command line that a POSIX shell splits back into the same words. It is printable: a word with a control
/// character or invalid UTF-8 in it is written as `"$(printf '...')"`.
std::string shell_command(const Words& words);

/// Replaces control characters and invalid UTF-8 with `\xNN`, so that the text cannot steer a terminal.
std::string printable(std::string_view text);

/// Whether the text matches one of the shell patterns, which have blanks between them.
bool matches_any(std::string_view patterns, const std::string& text);

/// The candidates that look most like `text`, best first.
Words near_matches(std::string_view text, const Words& candidates, std::size_t most);

/// "1 box", "2 boxes". Without `plural`, an "s" is added.
std::string counted(std::uint64_t count, std::string_view singular, std::string_view plural = {});

/// A hash that is the same in every release and on every machine.
std::uint64_t stable_hash(std::string_view text);

}  // namespace memprobe

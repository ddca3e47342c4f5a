#include "supervisor/verdict/python_dump.h"

#include <charconv>

#include "common/base/text.h"

namespace memprobe {
namespace {

template <typename Integer>
Integer leading_number(std::string_view text, int base) {
  Integer number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number, base);
  return number;
}

void append_utf8(std::string& text, std::uint32_t code) {
  // Python keeps a byte that is not UTF-8 as a lone surrogate.
  if (code < 0x80 || (code >= 0xdc80 && code <= 0xdcff)) return text.push_back(static_cast<char>(code & 0xffU));
  const unsigned following = code < 0x800 ? 1 : (code < 0x10000 ? 2 : 3);
  text += static_cast<char>(0xff80U >> following | code >> (6 * following));
  for (unsigned left = following; left-- > 0;) text += static_cast<char>(0x80U | (code >> (6 * left) & 0x3fU));
}

/// faulthandler writes all but printable ASCII as `\xNN`, `\uNNNN` or `\UNNNNNNNN`.
std::string without_escapes(std::string_view text) {
  std::string plain;
  while (!text.empty()) {
    const std::size_t digits =
        text.starts_with("\\x") ? 2 : (text.starts_with("\\u") ? 4 : (text.starts_with("\\U") ? 8 : 0));
    const bool escaped =
        digits != 0 && text.substr(2).find_first_not_of("0123456789abcdef") >= digits && text.size() >= 2 + digits;
    escaped ? append_utf8(plain, leading_number<std::uint32_t>(text.substr(2, digits), 16)) : plain.push_back(text[0]);
    text.remove_prefix(escaped ? 2 + digits : 1);
  }
  return plain;
}

}  // namespace

std::vector<PythonThread> parse_python_dump(std::string_view text) {
  constexpr std::string_view kBeforeFile = "File \"";
  constexpr std::string_view kBeforeLine = "\", line ";
  constexpr std::string_view kBeforeFunction = " in ";
  std::vector<PythonThread> threads;
  for (const std::string& line : split(text, '\n')) {
    if (line.ends_with("(most recent call first):")) {
      const auto id = line.find("hread 0x");
      threads.push_back({id == std::string::npos ? 0 : leading_number<std::uint64_t>(line.substr(id + 8), 16)});
    }
    const auto number = line.rfind(kBeforeLine);
    const auto function = line.find(kBeforeFunction, number);
    if (threads.empty() || !line.starts_with(kBeforeFile) || function == std::string::npos ||
        number < kBeforeFile.size())
      continue;
    threads.back().stack.push_back(
        {.function = without_escapes(line.substr(function + kBeforeFunction.size())),
         .module = "python",
         .file = without_escapes(line.substr(kBeforeFile.size(), number - kBeforeFile.size())),
         .line = std::max(leading_number<int>(line.substr(number + kBeforeLine.size()), 10), 0)});
  }
  return threads;
}

}  // namespace memprobe

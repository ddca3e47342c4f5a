#include "common/base/plan_text.h"

#include <fmt/format.h>
#include <iconv.h>

#include <charconv>
#include <optional>
#include <utility>

#include "common/base/errors.h"

namespace memprobe {
namespace {

/// What word processors and web pages put in place of a space or a line end.
std::string with_plain_spaces(std::string text) {
  for (const char* line_end : {"\r\n", "\r"}) text = replaced(text, line_end, "\n");
  for (const char* space : {"\xc2\xa0", "\xef\xbb\xbf"}) text = replaced(text, space, " ");
  return text;
}

/// Drops what stands before the subcommand in a line that was pasted from a report or a terminal.
void drop_program_name(Words& words) {
  if (words.size() > 1 && (words[0] == "again:" || words[0] == "$")) words.erase(words.begin());
  const std::string& first = words[0];
  if (first == "memprobe" || first.ends_with("/memprobe") || first.ends_with("scripts/run")) words.erase(words.begin());
}

constexpr std::string_view kPrintfStart = "$(printf '";
constexpr std::string_view kPrintfEnd = "')\"";

class PlanSplitter {
 public:
  PlanSplitter(std::string_view text, const std::string& name) : rest_(text), name_(name) {}

  std::vector<PlanLine> split() {
    while (!rest_.empty()) {
      const char c = take();
      if (c == '\n') {
        end_line();
      } else if (c == ' ' || c == '\t' || c == '\f' || c == '\x1a') {
        end_word();
      } else if (c == '#' && !word_) {
        rest_.remove_prefix(std::min(rest_.find('\n'), rest_.size()));
      } else if (c == '\\') {
        take_escape();
      } else if (c == '"' && rest_.starts_with(kPrintfStart)) {
        take_printf();
      } else if (c == '\'' || c == '"') {
        take_quoted(c);
      } else {
        word() += c;
      }
    }
    end_line();
    return std::move(lines_);
  }

 private:
  [[noreturn]] void refuse(const char* why) const {
    throw UsageError(fmt::format("{}:{}: {}", name_, line_.number == 0 ? number_ : line_.number, why));
  }

  char take() {
    const char c = rest_.front();
    rest_.remove_prefix(1);
    if (c == '\n') ++number_;
    if (c == '\0') refuse("this is not text: it holds a NUL byte");
    return c;
  }

  std::string& word() {
    if (line_.number == 0) line_.number = number_;
    return word_ ? *word_ : word_.emplace();
  }

  /// Blanks after a `\` that ends a line cannot be seen, so they are forgiven.
  void take_escape() {
    const auto next = rest_.find_first_not_of(" \t");
    if (next == std::string_view::npos || rest_[next] == '\n') {
      rest_.remove_prefix(std::min(next, rest_.size()));
      if (!rest_.empty()) take();
    } else {
      word() += take();
    }
  }

  void take_quoted(char mark) {
    std::string& text = word();
    while (!rest_.empty() && rest_.front() != mark && rest_.front() != '\n') {
      const char c = take();
      const bool escapes = mark == '"' && c == '\\' && rest_.find_first_of("\"\\$`") == 0;
      text += escapes ? take() : c;
    }
    if (rest_.empty() || take() != mark) refuse("a quote is not closed on its line");
  }

  /// The one expansion that a plan knows: the way that an `again` line spells bytes which cannot be printed.
  void take_printf() {
    const auto end = rest_.find(kPrintfEnd, kPrintfStart.size());
    if (end >= rest_.find('\n')) return take_quoted('"');
    std::string& text = word();
    const std::size_t left = rest_.size() - end;
    for (rest_.remove_prefix(kPrintfStart.size()); rest_.size() > left;) {
      unsigned char byte = 0;
      const char c = take();
      if (c != '\\') {
        text += c;
      } else if (std::from_chars(rest_.data(), rest_.data() + 3, byte, 8).ptr == rest_.data() + 3 && byte != 0) {
        text += static_cast<char>(byte);
        rest_.remove_prefix(3);
      } else {
        refuse("in a plan, printf knows only escapes of three octal digits, such as \\011");
      }
    }
    rest_.remove_prefix(kPrintfEnd.size());
    if (text.ends_with('\n')) refuse("a word may not end in a line end");
  }

  void end_word() {
    if (word_) line_.words.push_back(std::move(*word_));
    word_.reset();
  }

  void end_line() {
    end_word();
    if (line_.words.empty()) return;
    drop_program_name(line_.words);
    lines_.push_back(std::exchange(line_, {}));
  }

  std::string_view rest_;
  const std::string& name_;
  int number_ = 1;
  std::optional<std::string> word_;
  PlanLine line_;
  std::vector<PlanLine> lines_;
};

}  // namespace

bool is_utf16(std::string_view first_bytes) {
  return first_bytes.starts_with("\xff\xfe") || first_bytes.starts_with("\xfe\xff") ||
         (first_bytes.size() >= 2 && (first_bytes[0] == 0) != (first_bytes[1] == 0));
}

std::string decode_text(std::string_view bytes) {
  std::string text(bytes);
  if (is_utf16(bytes)) {
    std::string utf8(2 * bytes.size(), '\0');
    iconv_t converter = iconv_open("UTF-8", bytes[0] == 0 || bytes[0] == '\xfe' ? "UTF-16BE" : "UTF-16LE");
    if (reinterpret_cast<std::intptr_t>(converter) == -1)
      throw UsageError("it is UTF-16, which this C library cannot convert; save it as UTF-8");
    char* in = text.data();
    char* out = utf8.data();
    std::size_t in_left = text.size();
    std::size_t out_left = utf8.size();
    iconv(converter, &in, &in_left, &out, &out_left);
    iconv_close(converter);
    if (in_left != 0) throw UsageError("it starts as UTF-16, but is damaged or cut short");
    text = utf8.substr(0, utf8.size() - out_left);
  }
  return text.starts_with("\xef\xbb\xbf") ? text.substr(3) : text;
}

std::vector<PlanLine> parse_plan(std::string_view bytes, const std::string& name) {
  std::string text;
  try {
    if (bytes.size() > kMaxPlanBytes) throw UsageError("a plan has at most 16 MiB");
    text = with_plain_spaces(decode_text(bytes));
  } catch (const UsageError& error) {
    throw UsageError(name + ": " + error.what());
  }
  return PlanSplitter(text, name).split();
}

}  // namespace memprobe

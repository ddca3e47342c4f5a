#include "supervisor/verdict/secrets.h"

#include <algorithm>
#include <cctype>

namespace memprobe {
namespace {

constexpr std::string_view kMask = "REDACTED";
constexpr auto kNowhere = std::string_view::npos;

// Each list is of the words of a name, such as `hf` and `token` in `--hf-token`.
constexpr const char* kSecretsAnywhere = "*password *passwd passphrase *secret apikey";
constexpr const char* kSecretsAtEnd =
    "secrets credential credentials auth authorization bearer cookie signature sig pat";
/// With one of these at its end, a name says where a secret is or how it is treated.
constexpr const char* kAboutSecrets = "file path dir name id env stdin length";
/// In machine learning, a token is as often a piece of text.
constexpr const char* kTokensOfText =
    "pad eos bos unk sep cls mask blank start end stop special placeholder initializer image class prefix first last "
    "next new max min per";
/// A key is as often that of a dict, and a pass that of a model.
constexpr const char* kOwnersOfKeys =
    "api access private auth license licence account encryption signing master client app subscription service admin "
    "user db database redis smtp proxy aws azure hf wandb comet openai anthropic";

bool is_in_name(char one) {
  return std::isalnum(static_cast<unsigned char>(one)) != 0 || one == '_' || one == '-' || one == '.';
}

Words words_of_name(std::string_view name) {
  std::string spaced;
  for (std::size_t at = 0; at < name.size(); ++at) {
    const auto one = static_cast<unsigned char>(name[at]);
    if (at != 0 && std::isupper(one) != 0 && std::islower(static_cast<unsigned char>(name[at - 1])) != 0) spaced += ' ';
    spaced += std::isalnum(one) != 0 ? name[at] : ' ';
  }
  Words words = split(lowercase(spaced), ' ');
  std::erase(words, "");
  return words;
}

bool is_name_of_secret(std::string_view name) {
  const Words words = words_of_name(name);
  if (words.empty() || words[0] == "no" || matches_any(kAboutSecrets, words.back())) return false;
  const std::string& last = words.back();
  const std::string before = words.size() > 1 ? words[words.size() - 2] : "";
  if (std::ranges::any_of(words, [](const std::string& one) { return matches_any(kSecretsAnywhere, one); }))
    return true;
  if (last.ends_with("token")) return !matches_any(kTokensOfText, before);
  if (last != "key" && last != "pass" && last != "pwd") return matches_any(kSecretsAtEnd, last);
  const bool is_variable = std::ranges::none_of(name, [](unsigned char one) { return std::islower(one) != 0; });
  return is_variable || matches_any(kOwnersOfKeys, before) || (before.empty() && name.starts_with('-'));
}

/// Not a switch's value, the next option, or a shell's variable.
bool may_be_secret(std::string_view value) {
  return !value.empty() && !value.starts_with("--") && !matches_any("true false none -? $[a-z_{(]*", lowercase(value));
}

struct Span {
  std::size_t start = 0;
  std::size_t end = 0;
};

/// The value that follows the name in a script, in a URL's query or in JSON. It has no quotes.
Span value_after(std::string_view text, Span name) {
  const std::string_view rest = text.substr(name.end);
  const bool takes_next_word =
      text[name.start] == '-' || lowercase(text.substr(name.start, name.end - name.start)) == "bearer";
  std::size_t start = kNowhere;
  if (rest.starts_with('=') && !rest.starts_with("=="))
    start = name.end + 1;
  else if (rest.starts_with("\":") || rest.starts_with("':"))
    start = text.find_first_not_of(' ', name.end + 2);
  else if (takes_next_word && rest.find_first_of(" \t") == 0)
    start = text.find_first_not_of(" \t\\\n", name.end);
  if (start >= text.size()) return {};
  const bool is_quoted = text[start] == '"' || text[start] == '\'';
  const std::size_t end = is_quoted ? text.find(text[start], start + 1) : text.find_first_of(" \t\n;&|)}\"'", start);
  return {start + (is_quoted ? 1 : 0), std::min(end, text.size())};
}

/// Over HTTP, a user without a password is a token.
Span password_after(std::string_view text, Span scheme) {
  if (!text.substr(scheme.end).starts_with("://")) return {};
  const std::size_t start = scheme.end + 3;
  const std::string_view rest = text.substr(start);
  // A password may have a slash, and a port is followed by one.
  const std::string_view host = rest.substr(0, rest.find_first_of("/ \t\n"));
  const std::size_t port = host.find(':');
  const bool is_cut = host.find_first_of("@[") == kNowhere && port != kNowhere &&
                      (port + 1 == host.size() || host.find_first_not_of("0123456789", port + 1) != kNowhere);
  const std::string_view user =
      rest.substr(0, is_cut ? rest.substr(0, rest.find_first_of(" \t\n")).find('@') + 1 : host.rfind('@') + 1);
  if (user.empty()) return {};
  const std::size_t colon = user.find(':');
  if (colon == kNowhere && !text.substr(scheme.start, scheme.end - scheme.start).starts_with("http")) return {};
  return {start + colon + 1, start + user.size() - 1};
}

std::string masked_inside(std::string_view text) {
  std::string masked;
  std::size_t copied = 0;
  for (Span name; name.start < text.size(); name.start = std::max(name.end + 1, copied)) {
    for (name.end = name.start; name.end < text.size() && is_in_name(text[name.end]);) ++name.end;
    if (name.end == name.start) continue;
    Span secret = password_after(text, name);
    if (secret.end == 0 && is_name_of_secret(text.substr(name.start, name.end - name.start)))
      secret = value_after(text, name);
    if (!may_be_secret(text.substr(secret.start, secret.end - secret.start))) continue;
    masked.append(text, copied, secret.start - copied).append(kMask);
    copied = secret.end;
  }
  return masked.append(text, copied);
}

bool is_secrets_name_alone(std::string_view text) {
  return std::ranges::all_of(text, [](char one) { return is_in_name(one) || one == '+'; }) && is_name_of_secret(text);
}

}  // namespace

Words without_secrets(Words command) {
  std::string before;
  for (std::string& word : command) {
    const std::size_t equals = word.find('=');
    const bool is_script = matches_any("-c -[a-z]c", before);
    const bool is_value = before.starts_with('-') && is_secrets_name_alone(before) && may_be_secret(word);
    if (is_value) {
      word = kMask;
    } else if (!is_script && equals != kNowhere && is_secrets_name_alone(word.substr(0, equals))) {
      if (may_be_secret(word.substr(equals + 1))) word.replace(equals + 1, kNowhere, kMask);
    } else {
      word = masked_inside(word);
    }
    before = word;
  }
  return command;
}

}  // namespace memprobe

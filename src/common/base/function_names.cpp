#include "common/base/function_names.h"

#include <cxxabi.h>

#include <cctype>
#include <cstdlib>
#include <memory>

#include "common/base/text.h"

namespace memprobe {
namespace {

constexpr std::size_t kMaxTemplateLength = 32;

std::string demangled(const std::string& symbol) {
  std::string bare = symbol.substr(0, symbol.find_first_of("@."));  // a version, or a clone's suffix
  if (!bare.starts_with("_Z")) return bare;
  const std::unique_ptr<char, decltype(&std::free)> text(abi::__cxa_demangle(bare.c_str(), nullptr, nullptr, nullptr),
                                                         std::free);
  if (text) bare = text.get();
  return bare;
}

/// The length of the bracketed group that `text` starts with.
std::size_t group_length(std::string_view text) {
  int depth = 0;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (std::string_view("(<{[").find(text[i]) != std::string_view::npos) ++depth;
    if (std::string_view(")>}]").find(text[i]) != std::string_view::npos && --depth == 0) return i + 1;
  }
  return text.size();
}

/// The length of the `operator...` that `text` starts with, whose signs are no brackets.
std::size_t operator_length(std::string_view text) {
  if (!text.starts_with("operator") || text.size() < 9 || std::isalnum(static_cast<unsigned char>(text[8])) != 0 ||
      text[8] == '_')
    return 0;
  if (text.substr(8).starts_with("()")) return 10;
  return std::min(text[8] == ' ' ? text.find('(') : text.find_first_of("( ", 9), text.size());
}

std::string shortened(std::string_view text) {
  std::string name;
  while (!text.empty() && text[0] != ',' && text[0] != '>' && text[0] != ')') {
    std::size_t length = name.empty() || name.ends_with(':') ? operator_length(text) : 0;
    if (length != 0) {
      name += text.substr(0, length);
    } else if (text[0] == '(' || text[0] == '[' || text[0] == '{' || text[0] == '<') {
      length = group_length(text);
      if (text[0] == '{') name += "{lambda}";
      if (text[0] == '<') name += length <= kMaxTemplateLength ? text.substr(0, length) : "<...>";
      if (text.substr(length).starts_with(" const") && text[0] == '(') length += 6;
    } else {
      length = 1;
      name += text[0];
      if (text[0] == ' ' && text.size() > 1 && text[1] != '&') name.clear();  // what came before was the return type
    }
    text.remove_prefix(length);
  }
  return name.substr(0, name.find_last_not_of(" &") + 1);
}

/// The kernel in `CompileTimeFunctionPointer<Signature, &kernel>`.
std::string_view wrapped_kernel(std::string_view text) {
  const auto wrapper = text.find("CompileTimeFunctionPointer<");
  const auto pointer = wrapper == std::string_view::npos ? wrapper : text.find("), &", wrapper);
  if (pointer == std::string_view::npos) return {};
  text.remove_prefix(pointer + 4);
  return text.substr(text.starts_with('(') ? 1 : 0);
}

}  // namespace

std::string readable_function(const std::string& symbol, bool innermost) {
  return shorten_function(demangled(symbol), innermost);
}

std::string shorten_function(std::string text, bool innermost) {
  text = replaced(replaced(text, "<unnamed>::", ""), "(anonymous namespace)::", "");
  const std::string_view kernel = innermost ? wrapped_kernel(text) : "";
  std::string name = shortened(kernel.empty() ? text : kernel);
  if (const auto lambda = name.find("::{lambda}"); lambda != std::string::npos) name.resize(lambda + 10);
  return name;
}

}  // namespace memprobe

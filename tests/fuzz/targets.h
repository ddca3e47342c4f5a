#pragma once

#include <functional>
#include <map>
#include <string>

namespace memprobe::fuzz {

/// One for each parser. It takes any bytes, and throws or crashes only when the parser has a bug.
const std::map<std::string, std::function<void(const std::string&)>>& targets();

}  // namespace memprobe::fuzz

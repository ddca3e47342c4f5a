#pragma once

#include <string>
#include <string_view>

namespace memprobe {

/// A symbol as people would say it: demangled, and without return type, parameters, anonymous namespaces and template
/// arguments too long to read. A dispatcher wrapper that a kernel was inlined into gives the kernel's name when it is
/// the `innermost` frame.
std::string readable_function(const std::string& symbol, bool innermost);

/// The same for a name that is already demangled.
std::string shorten_function(std::string text, bool innermost);

}  // namespace memprobe

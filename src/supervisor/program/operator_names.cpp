#include "supervisor/program/operator_names.h"

#include <cstring>

#include "common/base/errors.h"
#include "common/base/files.h"

namespace memprobe {
namespace {

/// Whether a string in the library starts with the name and a bracket, as a schema does. The linker may have `merged`
/// it into the end of a longer one.
bool has_schema(std::string_view library, const std::string& name, bool merged) {
  const std::string wanted = name + "(";
  for (std::size_t from = 1; from < library.size();) {
    const auto* found =
        static_cast<const char*>(memmem(&library[from], library.size() - from, wanted.data(), wanted.size()));
    if (found == nullptr) return false;
    if (merged || found[-1] == 0 || found[-1] == ':') return true;
    from = static_cast<std::size_t>(found - library.data()) + 1;
  }
  return false;
}

/// `at::_ops::sum_dim_IntList` stands for `sum.dim_IntList`. Only the schemas tell which underscore was a dot.
std::string with_overload(const std::string& name, const std::string& torch_cpu) {
  try {
    const Mapping library = map_file(torch_cpu);
    for (const bool merged : {false, true}) {
      for (auto at = name.find('_', 1); at != std::string::npos; at = name.find('_', at + 1)) {
        std::string dotted = name;
        dotted[at] = '.';
        if (has_schema(library.text(), dotted, merged)) return dotted;
      }
      if (name.find('_', 1) == std::string::npos || has_schema(library.text(), name, merged)) break;
    }
  } catch (const CannotCheck&) {
    return name;
  }
  return name;
}

}  // namespace

std::string OperatorNames::running_in(const Stack& stack, const std::string& torch_cpu) {
  constexpr std::string_view kScope = "at::_ops::";
  for (const Frame& frame : stack) {
    if (!frame.function.starts_with(kScope)) continue;
    const std::string name =
        frame.function.substr(kScope.size(), frame.function.find("::", kScope.size()) - kScope.size());
    std::string& known = by_struct_[name];
    if (known.empty()) known = "aten::" + with_overload(name, torch_cpu);
    return known;
  }
  return "";
}

}  // namespace memprobe

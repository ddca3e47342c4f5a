#include "supervisor/heap/python/compiled_lines.h"

namespace memprobe::heap {

std::map<std::uint32_t, std::string> read_compiled_lines(PythonObjects& python, const std::string& file) {
  constexpr std::size_t kMostTracebackBytes = 16'384;
  const Address cache = python.entry_named(python.globals_of("torch._inductor.codecache"), "PyCodeCache");
  const Address by_file = python.entry_named(python.field(cache, python.layout.tp_dict), "linemaps");
  const std::vector<Address> columns = python.copy_items_of(python.entry_named(by_file, file));
  std::map<std::uint32_t, std::string> lines;
  if (columns.size() != 2) return lines;
  const std::vector<Address> numbers = python.copy_items_of(columns[0]);
  const std::vector<Address> tracebacks = python.copy_items_of(columns[1]);
  for (std::size_t i = 0; i < std::min(numbers.size(), tracebacks.size()); ++i)
    lines[python.small_number_of(numbers[i]).value_or(0)] = python.text_of(tracebacks[i], kMostTracebackBytes);
  return lines;
}

}  // namespace memprobe::heap

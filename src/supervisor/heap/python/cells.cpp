#include "supervisor/heap/python/cells.h"

#include "common/base/text.h"

namespace memprobe::heap {
namespace {

constexpr std::size_t kMostCellBytes = 1 << 20;

/// IPython ends each line, and strips the ends of an input.
std::string without_blanks(std::string code) {
  std::erase_if(code, [](unsigned char one) { return one <= ' '; });
  return code;
}

}  // namespace

/// The file's name is a hash of the code, so a cell that was run several times has the last of its numbers.
NotebookCell read_cell(PythonObjects& python, const std::string& file) {
  constexpr std::size_t kLinesInEntry = 2;
  NotebookCell cell;
  const Address cache = python.entry_named(python.globals_of("linecache"), "cache");
  const std::vector<Address> entry = python.copy_items_of(python.entry_named(cache, file));
  if (entry.size() <= kLinesInEntry) return cell;
  for (const Address line : python.copy_items_of(entry[kLinesInEntry])) cell.lines.push_back(python.text_of(line));
  const std::string code = without_blanks(join(cell.lines, ""));
  const std::vector<Address> inputs = python.copy_items_of(python.entry_named(python.globals_of("__main__"), "_ih"));
  for (std::size_t number = inputs.size(); number-- > 1 && cell.number == 0;) {
    if (without_blanks(python.text_of(inputs[number], kMostCellBytes)) == code)
      cell.number = static_cast<std::uint32_t>(number);
  }
  return cell;
}

}  // namespace memprobe::heap

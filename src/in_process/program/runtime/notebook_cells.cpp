#include "in_process/program/runtime/notebook_cells.h"

#include "common/base/users_files.h"
#include "in_process/guard/signals.h"
#include "in_process/program/runtime/process.h"
#include "in_process/program/runtime/python.h"
#include "in_process/program/runtime/python_frames.h"

namespace memprobe::guard {
namespace {

constinit std::atomic<std::uintptr_t> loaded_modules = 0;

std::uintptr_t global_of(std::string_view module, std::string_view name) {
  const std::uintptr_t found = entry_named(loaded_modules, module);
  return found != 0 ? entry_named(globals_of_module(found), name) : 0;
}

std::span<const std::uintptr_t> cached_lines_of(std::string_view file) {
  constexpr std::size_t kLinesInEntry = 2;
  const std::uintptr_t entry = entry_named(global_of("linecache", "cache"), file);
  return entry != 0 && items_of(entry).size() > kLinesInEntry ? items_of(items_of(entry)[kLinesInEntry])
                                                              : std::span<const std::uintptr_t>();
}

/// IPython ends each line, and strips the ends of an input, so line breaks do not count.
std::uint64_t hash_of_code(std::span<const std::uintptr_t> strings) {
  std::uint64_t hash = 1;
  for (const std::uintptr_t string : strings) {
    for (std::ptrdiff_t at = 0; at < characters_in(string); ++at) {
      if (const std::uint32_t code = character_at(string, at); code > ' ') hash = mix(hash, code);
    }
  }
  return hash;
}

/// The file's name is a hash of the code, so a cell that was run several times has the last of its numbers.
std::uint32_t number_of_cell(std::span<const std::uintptr_t> lines) {
  const std::uintptr_t history = global_of("__main__", "_ih");
  const std::span<const std::uintptr_t> inputs = history != 0 ? items_of(history) : std::span<const std::uintptr_t>();
  const std::uint64_t wanted = hash_of_code(lines);
  for (std::size_t number = inputs.size(); number-- > 1;) {
    if (hash_of_code(inputs.subspan(number, 1)) == wanted) return static_cast<std::uint32_t>(number);
  }
  return 0;
}

}  // namespace

void prepare_for_cells() {
  std::uintptr_t (*modules)() = nullptr;
  if (has_usual_python_objects() && resolve(modules, "PyImport_GetModuleDict")) loaded_modules = modules();
}

CellLine line_of_cell(std::string_view file, std::int32_t line) {
  CellLine found;
  if (loaded_modules == 0 || !has_any(file, {"/ipykernel_", "ipython-input-"}) || !is_users_python_file(file) ||
      python_has_ended())
    return found;
  const bool faulted = faults([&] {
    const std::span<const std::uintptr_t> lines = cached_lines_of(file);
    if (line < 1 || line > std::ssize(lines)) return;
    copy_as_utf8(lines[static_cast<std::size_t>(line - 1)], found.source);
    found.cell = number_of_cell(lines);
  });
  return faulted ? CellLine() : found;
}

}  // namespace memprobe::guard

#include "supervisor/program/looks/notebook_cells.h"

#include "common/base/python_files.h"
#include "common/protocol/packing.h"
#include "supervisor/heap/process_image.h"
#include "supervisor/process/foreground.h"
#include "supervisor/process/forked_child.h"

namespace memprobe {

namespace heap {
MEMPROBE_MEMBERS(NotebookCell, number, lines)
}  // namespace heap

namespace {

heap::NotebookCell cell_in_process(const std::string& file, pid_t pid, const PythonPlace& place) {
  constexpr double kSecondsForCell = 10;
  const UniqueFd memory = open_memory_of(pid);
  if (!memory) return {};
  ForkedChild reader([&](const Channel& to_parent) {
    const heap::ProcessImage image(pid, memory);
    heap::CachedMemory cached(image);
    heap::PythonObjects python(cached, place);
    std::ignore = to_parent.send(to_bytes(heap::read_cell(python, file)));
  });
  const Clock::time_point deadline = seconds_from_now(kSecondsForCell);
  for (bool is_open = true; is_open && Clock::now() < deadline;) {
    wait_for({{reader.channel().fd()}, deadline});
    is_open = reader.channel().read_available();
    if (const auto bytes = reader.channel().next()) return from_bytes<heap::NotebookCell>(*bytes);
  }
  return {};
}

}  // namespace

void NotebookCells::fill_in(Stack& stack, pid_t pid, const PythonPlace& python) {
  for (Frame& frame : stack) {
    if (!is_notebook_cell(frame.file)) continue;
    const auto [entry, is_new] = by_file_.try_emplace(frame.file);
    heap::NotebookCell& cell = entry->second;
    if (is_new) cell = cell_in_process(frame.file, pid, python);
    if (frame.line < 1 || frame.line > std::ssize(cell.lines)) continue;
    frame.source = trim(cell.lines[static_cast<std::size_t>(frame.line - 1)]);
    frame.cell = cell.number;
  }
}

}  // namespace memprobe

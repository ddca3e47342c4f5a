#include "supervisor/program/looks/job_sources.h"

#include <charconv>

#include "common/base/python_files.h"
#include "supervisor/heap/python/compiled_lines.h"
#include "supervisor/process/installation.h"
#include "supervisor/program/looks/quick_look.h"

namespace memprobe {
namespace heap {
MEMPROBE_MEMBERS(NotebookCell, number, lines)
}  // namespace heap

namespace {

template <typename Read>
auto read_about_file(const std::string& file, pid_t pid, const PythonPlace& place, Read read) {
  return quick_look(pid, [&](const heap::MemoryImage& image) {
    heap::CachedMemory cached(image);
    heap::PythonObjects python(cached, place);
    return read(python, file);
  });
}

/// From lines such as `File "model.py", line 12, in forward`.
Stack frames_in_traceback(const std::string& traceback) {
  constexpr std::string_view kBeforeFile = "File \"";
  constexpr std::string_view kBeforeLine = "\", line ";
  constexpr std::string_view kBeforeFunction = ", in ";
  Stack frames;
  for (const std::string& text : split(traceback, '\n')) {
    const std::size_t line = text.rfind(kBeforeLine);
    const std::size_t function = text.find(kBeforeFunction, line);
    if (!text.starts_with(kBeforeFile) || function == std::string::npos) continue;
    Frame frame{.function = text.substr(function + kBeforeFunction.size()),
                .module = "python",
                .file = text.substr(kBeforeFile.size(), line - kBeforeFile.size()),
                .is_compiled = true};
    std::from_chars(&text[line + kBeforeLine.size()], &text[function], frame.line);
    frames.insert(frames.begin(), std::move(frame));
  }
  return frames;
}

}  // namespace

const JobSources::File& JobSources::file_at(const fs::path& path) {
  constexpr std::size_t kMaxSourceBytes = std::size_t{16} << 20U;
  const auto [entry, is_new] = files_.try_emplace(path);
  File& file = entry->second;
  std::error_code ignored;
  if (!is_new || !fs::is_regular_file(path, ignored)) return file;
  file.text = read_file(path, kMaxSourceBytes).value_or("") + "\n";
  for (std::size_t start = 0; start < file.text.size(); start = file.text.find('\n', start) + 1)
    file.starts.push_back(static_cast<std::uint32_t>(start));
  return file;
}

void JobSources::learn_from(const Stack& stack, pid_t pid, const PythonPlace& python, const fs::path& folder) {
  Words files;
  for (auto frame = stack.rbegin(); frame != stack.rend(); ++frame) {
    if (frame->file.find(kScriptFolder) == std::string::npos) files.push_back(frame->file);
  }
  own_packages_.learn_from(files);
  for (const std::string& file : files) {
    if (is_notebook_cell(file)) {
      if (!cells_.contains(file)) cells_[file] = read_about_file(file, pid, python, heap::read_cell);
    } else if (is_users_python_file(file) || own_packages_.has(file)) {
      file_at(folder / file);
    }
  }
  // Inductor files its table only when the generated file has been imported, and then calls this function in it.
  for (const Frame& frame : stack) {
    if (is_generated_by_inductor(frame.file) && frame.function != "<module>" && !compiled_.contains(frame.file))
      compiled_[frame.file] = read_about_file(frame.file, pid, python, heap::read_compiled_lines);
  }
}

Stack JobSources::marked(Stack stack) const {
  for (auto frame = stack.begin(); frame != stack.end(); ++frame) {
    const auto lines = compiled_.find(frame->file);
    if (lines == compiled_.end()) continue;
    const auto after = lines->second.upper_bound(static_cast<std::uint32_t>(frame->line));
    if (after == lines->second.begin()) continue;
    const Stack replaced_frames = frames_in_traceback(std::prev(after)->second);
    stack.insert(frame + 1, replaced_frames.begin(), replaced_frames.end());
    break;
  }
  for (Frame& frame : stack) {
    frame.is_own = own_packages_.has(frame.file);
    const auto cell = cells_.find(frame.file);
    if (cell == cells_.end() || frame.line < 1 || frame.line > std::ssize(cell->second.lines)) continue;
    frame.source = trim(cell->second.lines[static_cast<std::size_t>(frame.line - 1)]);
    frame.cell = cell->second.number;
  }
  return stack;
}

Stack JobSources::with_source(Stack stack, const fs::path& folder) {
  std::erase_if(stack, [](const Frame& frame) { return frame.file.find(kScriptFolder) != std::string::npos; });
  stack = marked(std::move(stack));
  for (Frame& frame : stack) {
    const File& file = file_at(folder / frame.file);
    if (frame.line < 1 || frame.line > std::ssize(file.starts)) continue;
    const std::string_view rest =
        std::string_view(file.text).substr(file.starts[static_cast<std::size_t>(frame.line - 1)]);
    frame.source = trim(rest.substr(0, rest.find('\n')));
  }
  return stack;
}

}  // namespace memprobe

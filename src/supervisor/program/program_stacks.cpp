#include "supervisor/program/program_stacks.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/files.h"
#include "common/base/text.h"
#include "supervisor/program/program_listener.h"
#include "supervisor/program/shared_state.h"
#include "supervisor/verdict/frames.h"

namespace memprobe {

namespace {

/// `lines_of` gives those of a file.
template <typename Lines>
Stack add_source(Stack stack, const fs::path& folder, bool also_innermost, Lines lines_of) {
  std::erase_if(stack, [](const Frame& frame) { return frame.file.find(kScriptFolder) != std::string::npos; });
  for (Frame& frame : stack) {
    if (frame.line == 0 || !(is_users_python_frame(frame) || (also_innermost && &frame == stack.data()))) continue;
    const Words& lines = lines_of(folder / frame.file);
    if (frame.line <= std::ssize(lines)) frame.source = lines[static_cast<std::size_t>(frame.line - 1)];
  }
  return stack;
}

Words source_lines(const fs::path& path) {
  constexpr std::size_t kMaxSourceBytes = std::size_t{16} << 20U;
  std::error_code ignored;
  return fs::is_regular_file(path, ignored) ? split(read_file(path, kMaxSourceBytes).value_or(""), '\n') : Words();
}

}  // namespace

Stack with_source(Stack stack, const fs::path& folder) {
  return add_source(std::move(stack), folder, false, source_lines);
}

Stack SourceFiles::with_source(Stack stack, const fs::path& folder) {
  return add_source(std::move(stack), folder, true, [&](const fs::path& path) -> const Words& {
    return lines_.contains(path) ? lines_[path] : lines_[path] = source_lines(path);
  });
}

void cut_at_interpreter(Stack& stack) {
  const auto below_top = std::find_if_not(stack.begin(), stack.end(), [&](const Frame& frame) {
    return is_interpreter_frame(frame) || is_library_frame(frame);
  });
  auto end = std::find_if(stack.begin(), stack.end(), is_interpreter_frame);
  if (end < below_top) ++end;  // the interpreter itself made the access
  stack.erase(end, stack.end());
}

fs::path working_folder_of(pid_t pid) {
  std::error_code ignored;
  return fs::read_symlink(fmt::format("/proc/{}/cwd", pid), ignored);
}

std::optional<Stack> read_python_stack(std::string_view& message) {
  Stack stack;
  for (PythonFrameRecord frame; read_record(message, frame);) {
    if (frame.line == kEndOfPythonStack) return stack;
    const std::size_t name_bytes = std::size_t{frame.file_bytes} + frame.function_bytes;
    if (frame.line < 0 || message.size() < name_bytes) break;
    stack.push_back({.function = std::string(message.substr(frame.file_bytes, frame.function_bytes)),
                     .module = "python",
                     .file = std::string(message.substr(0, frame.file_bytes)),
                     .line = frame.line});
    message.remove_prefix(name_bytes);
  }
  return std::nullopt;
}

std::uint32_t PythonStacks::number_of(const Stack& stack) {
  std::uint32_t number = 0;
  for (auto frame = stack.rbegin(); frame != stack.rend(); ++frame) {
    const Line* line = &*lines_.insert({frame->function, frame->file, frame->line}).first;
    if (!frame->source.empty()) sources_[line] = frame->source;
    if (frame->cell != 0) cells_[frame->file] = frame->cell;
    const Node node(line, number);
    const auto [entry, is_new] = numbers_.try_emplace(node, nodes_.size());
    if (is_new) nodes_.push_back(node);
    number = entry->second;
  }
  return number;
}

Stack PythonStacks::stack_of(std::uint32_t number) const {
  Stack stack;
  for (; number != 0; number = nodes_[number].second) {
    const auto& [function, file, line] = *nodes_[number].first;
    Frame& frame = stack.emplace_back(Frame{function, "python", file, line});
    if (const auto source = sources_.find(nodes_[number].first); source != sources_.end())
      frame.source = source->second;
    if (const auto cell = cells_.find(file); cell != cells_.end()) frame.cell = cell->second;
  }
  return stack;
}

}  // namespace memprobe

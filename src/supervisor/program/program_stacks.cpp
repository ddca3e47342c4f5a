#include "supervisor/program/program_stacks.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/files.h"
#include "common/base/text.h"
#include "supervisor/program/program_listener.h"
#include "supervisor/program/shared_state.h"
#include "supervisor/verdict/frames.h"

namespace memprobe {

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
    const Node node(line, number);
    const auto [entry, is_new] = numbers_.try_emplace(node, nodes_.size());
    if (is_new) nodes_.push_back(node);
    number = entry->second;
  }
  return number;
}

Stack PythonStacks::as_sent(std::uint32_t number) const {
  Stack stack;
  for (; number != 0; number = nodes_[number].second) {
    const auto& [function, file, line] = *nodes_[number].first;
    stack.push_back({function, "python", file, line});
  }
  return stack;
}

}  // namespace memprobe

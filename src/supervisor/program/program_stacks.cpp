#include "supervisor/program/program_stacks.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/files.h"
#include "common/base/text.h"
#include "supervisor/verdict/cause.h"
#include "supervisor/verdict/python_dump.h"

namespace memprobe {

Stack with_source(Stack stack, const fs::path& folder) {
  constexpr std::size_t kMaxSourceBytes = std::size_t{16} << 20U;
  std::erase_if(stack, [](const Frame& frame) { return frame.file.find(kScriptFolder) != std::string::npos; });
  for (Frame& frame : stack) {
    const fs::path path = folder / frame.file;
    std::error_code ignored;
    if (!is_users_python_frame(frame) || frame.line == 0 || !fs::is_regular_file(path, ignored)) continue;
    const Words lines = split(read_file(path, kMaxSourceBytes).value_or(""), '\n');
    if (frame.line <= std::ssize(lines)) frame.source = lines[static_cast<std::size_t>(frame.line - 1)];
  }
  return stack;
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

Stack python_stack_of(const std::string& dump, std::initializer_list<std::uint64_t> wanted, const fs::path& folder) {
  const std::vector<PythonThread> threads = parse_python_dump(dump);
  for (const std::uint64_t id : wanted) {
    for (const PythonThread& thread : threads) {
      if (thread.id == id && !thread.stack.empty()) return with_source(thread.stack, folder);
    }
  }
  return threads.empty() ? Stack() : with_source(threads.back().stack, folder);
}

}  // namespace memprobe

#pragma once

#include <initializer_list>

#include "memprobe/finding.h"
#include "supervisor/process/installation.h"

namespace memprobe {

/// The end of the path of the scripts that memprobe runs in a program.
inline constexpr const char* kScriptFolder = MEMPROBE_SHARE "/python/";

/// The Python stack says the same as the interpreter's frames, and better.
void cut_at_interpreter(Stack& stack);

/// Empty when the process has ended.
fs::path working_folder_of(pid_t pid);

/// The stack of the first of the wanted threads that runs Python, else that of the oldest thread. It has the text of
/// the user's lines, and none of memprobe's own frames.
Stack python_stack_of(const std::string& dump, std::initializer_list<std::uint64_t> wanted, const fs::path& folder);

/// Adds the text of the user's own lines, and leaves out memprobe's frames.
Stack with_source(Stack stack, const fs::path& folder);

}  // namespace memprobe

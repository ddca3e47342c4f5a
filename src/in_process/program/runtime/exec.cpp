// Keeps a child under watch when its parent clears the environment, sets LD_PRELOAD itself, or has changed its user.
// All but `system` and `popen` run after vfork too, so they take nothing from the heap.

#include <alloca.h>
#include <fcntl.h>
#include <sys/syscall.h>

#include <cerrno>
#include <cstdarg>
#include <cstring>
#include <span>
#include <utility>

#include "in_process/program/runtime/address_limit.h"
#include "in_process/program/runtime/next.h"
#include "in_process/program/runtime/privileges.h"
#include "in_process/program/runtime/process.h"

namespace memprobe::guard {
namespace {

constexpr std::string_view kPreloadPrefix = "LD_PRELOAD=";

char* copy_to(char* end, std::string_view text) { return std::copy(text.begin(), text.end(), end); }

/// The copy of this library that this process's user can read. With none, the loader would only print an error.
std::string_view readable_preload() {
  const SavedErrno saved_errno;
  for (const auto* path : {&settings->preload, &settings->spare_preload}) {
    if (access(path->data(), R_OK) == 0) return path->data();
  }
  return "";
}

/// Calls `use` with an entry for LD_PRELOAD that has this library in front of `others`.
template <typename Use>
auto with_preload_entry(std::string_view others, Use use) {
  std::string_view ours = readable_preload();
  char* const entry = static_cast<char*>(alloca(kPreloadPrefix.size() + ours.size() + others.size() + 2));
  char* end = copy_to(entry, kPreloadPrefix);
  // compute-sanitizer puts its own library first, and the one that goes with it serves no malloc.
  const std::size_t found = ours.empty() ? std::string_view::npos : others.find(ours);
  if (found == 0 || (found != std::string_view::npos && settings->options.under_sanitizer()))
    ours = std::exchange(others, "");
  end = copy_to(end, ours);
  while (!others.empty()) {
    const std::string_view one = take_until(others, ": ");
    if (one.empty() || one == settings->preload.data() || one == settings->spare_preload.data()) continue;
    end = copy_to(copy_to(end, end[-1] == '=' ? "" : ":"), one);
  }
  *end = 0;
  return use(entry);
}

/// Calls `start` with an environment in which this library is preloaded first, and can find the supervisor.
template <typename Start>
int with_our_variables(const Executable& executable, char* const* environment, Start start) {
  if (program == nullptr) return start(environment);
  note_if_privileged(executable);
  std::size_t count = 0;
  while (environment != nullptr && environment[count] != nullptr) ++count;
  auto** entries = static_cast<char**>(alloca((count + 3) * sizeof(char*)));
  char** end = entries;
  const char* others = "";
  bool has_ours = false;
  for (char* entry : std::span(environment, count)) {
    has_ours = has_ours || std::strncmp(entry, settings->variable.data(), std::strlen(kProgramVariable) + 1) == 0;
    if (std::string_view(entry).starts_with(kPreloadPrefix)) {
      others = entry + kPreloadPrefix.size();
    } else {
      *end++ = entry;
    }
  }
  if (!has_ours) *end++ = const_cast<char*>(settings->variable.data());
  return with_preload_entry(others, [&](char* entry) {
    end[0] = entry;
    end[1] = nullptr;
    return start(entries);
  });
}

/// The same for a call that replaces this process.
template <typename Exec>
int exec_watched(const Executable& executable, char* const* environment, Exec exec) {
  if (on_spawn != nullptr && getpid() != own_pid) on_spawn(getpid());
  return with_our_variables(executable, environment, [&](char* const* entries) {
    return with_asked_address_limit([&] { return exec(entries); });
  });
}

int after_spawn(int error, const pid_t* child) {
  if (error == 0 && child != nullptr && on_spawn != nullptr) on_spawn(*child);
  return error;
}

char* copy_quoted_to(char* end, std::string_view text) {
  end = copy_to(end, " '");
  for (const char& letter : text) end = copy_to(end, letter == '\'' ? "'\\''" : std::string_view(&letter, 1));
  return copy_to(end, "'");
}

/// glibc starts the shell by a call of its own, with `environ`, which other threads may be reading. So that shell is
/// told to set the variables, and to become a second one, which is watched.
template <typename Start>
auto with_watched_shell(const char* command, Start start) {
  if (program == nullptr || command == nullptr) return start(command);
  const char* set = std::getenv("LD_PRELOAD");
  const std::string_view others = set != nullptr ? set : "";
  const bool has_ours = std::getenv(kProgramVariable) != nullptr;
  return with_preload_entry(others, [&](std::string_view entry) {
    constexpr std::size_t kLongestArgument = 131'072;
    constexpr std::size_t kQuotedBytesPerByte = 4;
    if (has_ours && entry.data() + kPreloadPrefix.size() == others) return start(command);
    auto* const line = static_cast<char*>(
        std::malloc(kQuotedBytesPerByte * (entry.size() + settings->variable.size() + std::strlen(command))));
    if (line == nullptr) return start(command);
    char* end = copy_quoted_to(copy_to(line, "export"), entry);
    if (!has_ours) end = copy_quoted_to(end, settings->variable.data());
    *copy_to(copy_quoted_to(copy_to(end, "; exec /bin/sh -c"), command), " sh") = 0;
    const auto started = start(std::strlen(line) < kLongestArgument ? line : command);
    std::free(line);
    return started;
  });
}

/// Gathers the arguments of `execl` and its like. What follows their null pointer is left in `rest`.
template <typename Start>
int with_arguments(const char* first, va_list* rest, Start start) {
  std::size_t count = 1;
  va_list counted;
  va_copy(counted, *rest);
  for (const char* word = first; word != nullptr; word = va_arg(counted, const char*)) ++count;
  va_end(counted);
  auto** arguments = static_cast<char**>(alloca(count * sizeof(char*)));
  arguments[0] = const_cast<char*>(first);
  for (std::size_t i = 1; i < count; ++i) arguments[i] = va_arg(*rest, char*);
  return start(arguments);
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" int execve(const char* path, char* const* arguments, char* const* environment) noexcept {
  return exec_watched({path}, environment,
                      [&](char* const* entries) { return next().execve(path, arguments, entries); });
}

extern "C" int execvpe(const char* file, char* const* arguments, char* const* environment) noexcept {
  return exec_watched({.name = file, .on_path = true}, environment,
                      [&](char* const* entries) { return next().execvpe(file, arguments, entries); });
}

extern "C" int fexecve(int file, char* const* arguments, char* const* environment) noexcept {
  return exec_watched({"", file}, environment,
                      [&](char* const* entries) { return next().fexecve(file, arguments, entries); });
}

/// glibc has had this only since 2.34.
extern "C" int execveat(int folder, const char* path, char* const* arguments, char* const* environment,
                        int flags) noexcept {
  return exec_watched({path, folder}, environment, [&](char* const* entries) {
    return static_cast<int>(syscall(SYS_execveat, folder, path, arguments, entries, flags));
  });
}

extern "C" int execv(const char* path, char* const* arguments) noexcept { return execve(path, arguments, environ); }
extern "C" int execvp(const char* file, char* const* arguments) noexcept { return execvpe(file, arguments, environ); }

extern "C" int execl(const char* path, const char* first, ...) noexcept {
  va_list rest;
  va_start(rest, first);
  const int result = with_arguments(first, &rest, [&](char** arguments) { return execv(path, arguments); });
  va_end(rest);
  return result;
}

extern "C" int execlp(const char* file, const char* first, ...) noexcept {
  va_list rest;
  va_start(rest, first);
  const int result = with_arguments(first, &rest, [&](char** arguments) { return execvp(file, arguments); });
  va_end(rest);
  return result;
}

extern "C" int execle(const char* path, const char* first, ...) noexcept {
  va_list rest;
  va_start(rest, first);
  const int result =
      with_arguments(first, &rest, [&](char** arguments) { return execve(path, arguments, va_arg(rest, char**)); });
  va_end(rest);
  return result;
}

extern "C" int posix_spawn(pid_t* pid, const char* path, const posix_spawn_file_actions_t* actions,
                           const posix_spawnattr_t* attributes, char* const* arguments, char* const* environment) {
  return with_our_variables({path}, environment, [&](char* const* entries) {
    return after_spawn(next().posix_spawn(pid, path, actions, attributes, arguments, entries), pid);
  });
}

extern "C" int posix_spawnp(pid_t* pid, const char* file, const posix_spawn_file_actions_t* actions,
                            const posix_spawnattr_t* attributes, char* const* arguments, char* const* environment) {
  return with_our_variables({.name = file, .on_path = true}, environment, [&](char* const* entries) {
    return after_spawn(next().posix_spawnp(pid, file, actions, attributes, arguments, entries), pid);
  });
}

extern "C" int system(const char* command) { return with_watched_shell(command, next().system); }

extern "C" FILE* popen(const char* command, const char* mode) {
  return with_watched_shell(command, [&](const char* line) { return next().popen(line, mode); });
}

#pragma GCC visibility pop

}  // namespace memprobe::guard

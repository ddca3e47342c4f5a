// Keeps a child under watch when its parent clears the environment, or sets LD_PRELOAD itself.

#include <alloca.h>
#include <spawn.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>

#include "target/program/runtime/process.h"

namespace memprobe::guard {
namespace {

constexpr std::string_view kPreloadPrefix = "LD_PRELOAD=";

constinit FixedText<4200> state_entry{};

/// Calls `start` with an environment in which this library is preloaded first. It runs after vfork too, so it uses only
/// the stack.
template <typename Start>
int with_our_variables(char* const* environment, Start start) {
  if (program == nullptr) return start(environment);
  std::size_t count = 0;
  while (environment != nullptr && environment[count] != nullptr) ++count;
  auto** entries = static_cast<char**>(alloca((count + 3) * sizeof(char*)));
  char** end = entries;
  const char* others = "";
  const std::size_t state_prefix = std::strlen(kProgramVariable) + 1;
  bool has_state = false;
  for (std::size_t i = 0; i < count; ++i) {
    has_state = has_state || std::strncmp(environment[i], state_entry.data(), state_prefix) == 0;
    if (std::string_view(environment[i]).starts_with(kPreloadPrefix)) {
      others = environment[i] + kPreloadPrefix.size();
    } else {
      *end++ = environment[i];
    }
  }
  if (!has_state) *end++ = state_entry.data();
  // compute-sanitizer puts its own library first, and the one that goes with it serves no malloc.
  const char* found = std::strstr(others, program->preload.data());
  const bool is_there = found == others || (found != nullptr && program->options.under_sanitizer());
  const char* ours = is_there ? "" : program->preload.data();
  const std::size_t size = kPreloadPrefix.size() + std::strlen(ours) + std::strlen(others) + 2;
  *end = static_cast<char*>(alloca(size));
  std::snprintf(*end, size, "%s%s%s%s", kPreloadPrefix.data(), ours, *ours != 0 && *others != 0 ? ":" : "", others);
  end[1] = nullptr;
  return start(entries);
}

using Exec = int(const char*, char* const*, char* const*);
using Spawn = int(pid_t*, const char*, const posix_spawn_file_actions_t*, const posix_spawnattr_t*, char* const*,
                  char* const*);

constinit Exec* next_execve = nullptr;
constinit Exec* next_execvpe = nullptr;
constinit Spawn* next_spawn = nullptr;
constinit Spawn* next_spawnp = nullptr;

/// After vfork, dlsym is not safe.
[[gnu::constructor]] void prepare_for_exec() {
  next_function(next_execve, "execve");
  next_function(next_execvpe, "execvpe");
  const char* path = std::getenv(kProgramVariable);
  std::snprintf(state_entry.data(), state_entry.size(), "%s=%s", kProgramVariable, path != nullptr ? path : "");
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" int execve(const char* path, char* const* arguments, char* const* environment) noexcept {
  return with_our_variables(environment, [&](char* const* entries) {
    return next_function(next_execve, "execve")(path, arguments, entries);
  });
}

extern "C" int execvpe(const char* file, char* const* arguments, char* const* environment) noexcept {
  return with_our_variables(environment, [&](char* const* entries) {
    return next_function(next_execvpe, "execvpe")(file, arguments, entries);
  });
}

extern "C" int execv(const char* path, char* const* arguments) noexcept { return execve(path, arguments, environ); }
extern "C" int execvp(const char* file, char* const* arguments) noexcept { return execvpe(file, arguments, environ); }

extern "C" int posix_spawn(pid_t* pid, const char* path, const posix_spawn_file_actions_t* actions,
                           const posix_spawnattr_t* attributes, char* const* arguments, char* const* environment) {
  return with_our_variables(environment, [&](char* const* entries) {
    return next_function(next_spawn, "posix_spawn")(pid, path, actions, attributes, arguments, entries);
  });
}

extern "C" int posix_spawnp(pid_t* pid, const char* file, const posix_spawn_file_actions_t* actions,
                            const posix_spawnattr_t* attributes, char* const* arguments, char* const* environment) {
  return with_our_variables(environment, [&](char* const* entries) {
    return next_function(next_spawnp, "posix_spawnp")(pid, file, actions, attributes, arguments, entries);
  });
}

#pragma GCC visibility pop

}  // namespace memprobe::guard

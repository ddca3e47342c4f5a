#include "supervisor/libtorch/library_cache.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "common/base/errors.h"
#include "supervisor/process/interrupt.h"
#include "supervisor/process/process.h"
#include "supervisor/verdict/diagnose.h"

namespace memprobe {
namespace {

constexpr double kCompileSeconds = 900;

void compile(const Recipe& recipe, const fs::path& output) {
  Words command = compiler_command();
  if (command.empty() || !find_program(command[0]))
    throw CannotCheck("there is no C++ compiler to build " + recipe.what + "; install g++ or set CXX");
  fmt::print(stderr, "memprobe: building {}; this happens once, and takes some seconds\n", printable(recipe.what));
  command.insert(command.end(), recipe.arguments.begin(), recipe.arguments.end());
  command.insert(command.end(), {"-o", output});
  const Finished finished = run_to_end(
      {.arguments = command, .environment = {{"TMPDIR", output.parent_path()}, {"LD_PRELOAD", ""}}}, kCompileSeconds);
  if (finished.succeeded) return;
  if (std::ranges::any_of(split(finished.output, '\n'),
                          [](const std::string& line) { return matches_any("*error*-std=c++*", line); }))
    throw CannotCheck(fmt::format("{} is too old to build {}; set CXX to g++ 11 or newer", command[0], recipe.what));
  const auto error = finished.output.rfind('\n', finished.output.find("error"));
  throw CannotCheck(
      fmt::format("{} in {} did not build: {}", recipe.what, quote(recipe.install.string()),
                  abbreviate(trim(finished.output.substr(error == std::string::npos ? 0 : error)), 1000)));
}

/// Holds a lock until it is closed or its process dies. Where the file system has no locks, everyone builds.
UniqueFd take_lock(const fs::path& path) {
  UniqueFd lock(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  while (lock && flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK && errno != EINTR) return {};
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    throw_if_interrupted();
  }
  return lock;
}

bool is_built(const fs::path& library) {
  std::error_code error;
  return fs::file_size(library, error) > 0 && !error;
}

fs::path build_into(const fs::path& folder, const Recipe& recipe) {
  const std::string& file_name = recipe.file_name;
  fs::path target = folder / file_name;
  const UniqueFd lock = take_lock(folder / ("." + file_name + ".lock"));
  if (is_built(target)) return target;
  const std::string scratch_prefix = "." + file_name + ".building-";
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    if (lock && entry.path().filename().string().starts_with(scratch_prefix))
      fs::remove_all(entry, error);  // a killed builder's
  }
  const TemporaryFolder scratch(folder / scratch_prefix);
  const fs::path built = scratch.path() / "library";
  compile(recipe, built);
  fsync(open_regular_file(built).get());
  fs::rename(built, target, error);
  if (error) throw CannotCheck("cannot keep " + target.string() + ": " + error.message());
  return target;
}

bool make_writable_folder(const fs::path& folder) {
  if (!folder.is_absolute()) return false;
  std::error_code ignored;
  fs::create_directories(folder, ignored);
  return access(folder.c_str(), W_OK | X_OK) == 0;
}

}  // namespace

Words compiler_command() {
  const std::string compiler = environment_variable("CXX");
  Words command = split(compiler.empty() ? "c++" : compiler, ' ');
  std::erase(command, "");
  return command;
}

fs::path LibraryCache::get(const Recipe& recipe) {
  const std::string& file_name = recipe.file_name;
  const fs::path cache = cache_path() / "adapters";
  for (const fs::path& folder : {helper_path("adapters"), cache}) {
    if (folder.is_absolute() && is_built(folder / file_name)) return folder / file_name;
  }
  if (make_writable_folder(cache)) return build_into(cache, recipe);
  if (!fallback_) {
    fmt::print(stderr,
               "memprobe: there is no cache folder to write to, so every run builds again; set XDG_CACHE_HOME\n");
    fallback_.emplace(temporary_path() / "memprobe-");
  }
  return build_into(fallback_->path(), recipe);
}

void LibraryCache::install(const Recipe& recipe) {
  const fs::path folder = helper_path("adapters");
  if (!make_writable_folder(folder)) throw CannotCheck("cannot write to " + folder.string());
  build_into(folder, recipe);
}

}  // namespace memprobe

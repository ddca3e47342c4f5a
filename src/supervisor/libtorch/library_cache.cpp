#include "supervisor/libtorch/library_cache.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "common/base/errors.h"
#include "common/base/numbers.h"
#include "supervisor/process/interrupt.h"
#include "supervisor/process/process.h"
#include "supervisor/verdict/diagnose.h"

namespace memprobe {
namespace {

constexpr double kCompileSeconds = 900;

/// The worker has loaded these before it loads the library, so they are linked by name and with no path.
constexpr std::array kLinkFlags{"-Wl,--no-as-needed", "-ltorch_cpu", "-lc10"};

class Recipe {
 public:
  Recipe(TorchLibrary library, const TorchInstall& torch)
      : torch_(torch),
        with_asan_(library == TorchLibrary::asan_selftest),
        name_(library == TorchLibrary::adapter ? "adapter" : "selftest"),
        sources_(library == TorchLibrary::adapter
                     ? Words{"adapter/cuda.cpp", "adapter/tensors.cpp", "adapter/operators.cpp", "adapter/adapter.cpp"}
                     : Words{"planted/planted_operators.cpp"}),
        c10_(map_file(torch.library("libc10.so"))) {}

  [[nodiscard]] std::string file_name() const {
    std::error_code ignored;
    std::string identity = fmt::format("{} {} {}", torch_.version, std::hash<std::string_view>()(c10_.text()),
                                       fs::file_size(torch_.library("libtorch_cpu.so"), ignored));
    Words inputs = sources_;
    inputs.insert(inputs.end(), {"adapter/value.h", "memprobe/adapter.h"});
    for (const std::string& input : inputs) identity += map_file(shared_path(input)).text();
    std::string version = torch_.version;
    std::replace(version.begin(), version.end(), '/', '_');
    return fmt::format("{}-{}-{:016x}.so", name_, version,
                       stable_hash(identity + join(flags(), " ") + join({kLinkFlags.begin(), kLinkFlags.end()}, " ")));
  }

  void compile(const fs::path& output) const {
    Words command = compiler_command();
    if (command.empty() || !find_program(command[0])) {
      throw CannotCheck(
          fmt::format("the {} for torch {} must be built once, and there is no C++ compiler; install one, set CXX, or "
                      "configure memprobe with -DMEMPROBE_TORCH=PATH on a machine that has one",
                      name_, torch_.version));
    }
    fmt::print(stderr, "memprobe: building the {} for torch {}; this happens once, and takes some seconds\n", name_,
               printable(torch_.version));
    const Words fixed = flags();
    command.insert(command.end(), fixed.begin(), fixed.end());
    const fs::path c10 = torch_.library("libc10.so");
    // conda keeps the headers in the prefix, beside the folder of the real libraries.
    for (const fs::path& headers : {torch_.root / "include", c10.parent_path().parent_path() / "include"}) {
      if (headers != "/usr/include") command.insert(command.end(), {"-isystem", headers});
    }
    command.insert(command.end(), {"-I", shared_path("")});
    // The time goes into LibTorch's headers, so all sources form one translation unit.
    for (std::size_t i = 0; i + 1 < sources_.size(); ++i)
      command.insert(command.end(), {"-include", shared_path(sources_[i])});
    command.insert(command.end(), {shared_path(sources_.back()), "-o", output, "-L", torch_.root / "lib"});
    command.insert(command.end(), kLinkFlags.begin(), kLinkFlags.end());
    const Finished finished = run_to_end(
        {.arguments = command, .environment = {{"TMPDIR", output.parent_path()}, {"LD_PRELOAD", ""}}}, kCompileSeconds);
    if (finished.succeeded) return;
    const auto error = finished.output.rfind('\n', finished.output.find("error"));
    throw CannotCheck(
        fmt::format("the {} for torch {} in {} did not build: {}", name_, torch_.version, quote(torch_.root.string()),
                    abbreviate(trim(finished.output.substr(error == std::string::npos ? 0 : error)), 1000)));
  }

 private:
  [[nodiscard]] Words flags() const {
    const Words parts = split(torch_.version, '.');
    const auto number = [&](std::size_t i) { return i < parts.size() ? read_integer(parts[i]).value_or(99) : 99; };
    const bool needs_cpp20 = std::pair(number(0), number(1)) >= std::pair<std::int64_t, std::int64_t>(2, 10);
    // The constructor of c10::Error takes a std::string, and its mangled name tells which one.
    const bool cxx11_abi = c10_.text().find("_ZN3c105ErrorC2ENS_14SourceLocationESs") == std::string_view::npos;
    Words all{needs_cpp20 ? "-std=c++20" : "-std=c++17",
              fmt::format("-D_GLIBCXX_USE_CXX11_ABI={:d}", cxx11_abi),
              "-O1",
              "-DNDEBUG",
              "-w",
              "-pipe",
              "-fPIC",
              "-shared",
              "-fvisibility=hidden"};
    if (with_asan_) all.emplace_back("-fsanitize=address");
    return all;
  }

  const TorchInstall& torch_;
  bool with_asan_;
  std::string name_;
  Words sources_;
  Mapping c10_;
};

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

fs::path build_into(const fs::path& folder, const Recipe& recipe, const std::string& file_name) {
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
  recipe.compile(built);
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

fs::path LibraryCache::get(TorchLibrary library, const TorchInstall& torch) {
  const Recipe recipe(library, torch);
  const std::string file_name = recipe.file_name();
  const fs::path cache = cache_path() / "adapters";
  for (const fs::path& folder : {helper_path("adapters"), cache}) {
    if (folder.is_absolute() && is_built(folder / file_name)) return folder / file_name;
  }
  if (make_writable_folder(cache)) return build_into(cache, recipe, file_name);
  if (!fallback_) {
    fmt::print(stderr,
               "memprobe: there is no cache folder to write to, so every run builds again; set XDG_CACHE_HOME\n");
    fallback_.emplace(temporary_path() / "memprobe-");
  }
  return build_into(fallback_->path(), recipe, file_name);
}

void LibraryCache::install(TorchLibrary library, const TorchInstall& torch) {
  const fs::path folder = helper_path("adapters");
  if (!make_writable_folder(folder)) throw CannotCheck("cannot write to " + folder.string());
  const Recipe recipe(library, torch);
  build_into(folder, recipe, recipe.file_name());
}

}  // namespace memprobe

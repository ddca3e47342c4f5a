#include "supervisor/libtorch/recipes.h"

#include <fmt/format.h>

#include "common/base/numbers.h"

namespace memprobe {
namespace {

Words flags_with(Words flags) {
  flags.insert(flags.end(), {"-O1", "-DNDEBUG", "-w", "-pipe", "-fPIC", "-shared", "-fvisibility=hidden"});
  return flags;
}

std::string text_of_sources(const Words& sources) {
  std::string text;
  for (const std::string& source : sources) text += map_file(shared_path(source)).text();
  return text;
}

Words torch_flags(const TorchInstall& torch, const Mapping& c10) {
  const Words parts = split(torch.version, '.');
  const auto number = [&](std::size_t i) { return i < parts.size() ? read_integer(parts[i]).value_or(99) : 99; };
  const bool needs_cpp20 = std::pair(number(0), number(1)) >= std::pair<std::int64_t, std::int64_t>(2, 10);
  // The constructor of c10::Error takes a std::string, and its mangled name tells which one.
  const bool cxx11_abi = c10.text().find("_ZN3c105ErrorC2ENS_14SourceLocationESs") == std::string_view::npos;
  return flags_with(
      {needs_cpp20 ? "-std=c++20" : "-std=c++17", fmt::format("-D_GLIBCXX_USE_CXX11_ABI={:d}", cxx11_abi)});
}

struct LibraryParts {
  std::string name;
  Words sources;
  Words headers;
};

LibraryParts parts_of(TorchLibrary library) {
  const Words of_adapter{"adapter/value.h", "memprobe/adapter.h"};
  if (library == TorchLibrary::values)
    return {"simulation",
            {"values/storages.cpp", "values/guesses.cpp", "values/operators.cpp"},
            {"values/values.h", "memprobe/simulation.h"}};
  if (library != TorchLibrary::adapter) return {"selftest", {"planted/planted_operators.cpp"}, of_adapter};
  return {"adapter",
          {"adapter/device.cpp", "adapter/device_bytes.cpp", "adapter/bands.cpp", "adapter/tensors.cpp",
           "adapter/operators.cpp", "adapter/gradients.cpp", "adapter/adapter.cpp"},
          of_adapter};
}

}  // namespace

Recipe torch_recipe(TorchLibrary library, const TorchInstall& torch) {
  const auto [name, sources, own_headers] = parts_of(library);
  const fs::path c10_path = torch.library("libc10.so");
  const Mapping c10 = map_file(c10_path);
  Words arguments = torch_flags(torch, c10);
  if (library == TorchLibrary::asan_selftest) arguments.emplace_back("-fsanitize=address");
  // The worker has loaded these before it loads the library, so they are linked by name and with no path.
  const Words libraries{"-Wl,--no-as-needed", "-ltorch_cpu", "-lc10"};
  std::error_code ignored;
  const std::string identity =
      fmt::format("{} {} {}{}{}{}{}", torch.version, std::hash<std::string_view>()(c10.text()),
                  fs::file_size(torch.library("libtorch_cpu.so"), ignored), text_of_sources(sources),
                  text_of_sources(own_headers), join(arguments, " "), join(libraries, " "));

  // conda keeps the headers in the prefix, beside the folder of the real libraries.
  for (const fs::path& headers : {torch.root / "include", c10_path.parent_path().parent_path() / "include"}) {
    if (headers != "/usr/include") arguments.insert(arguments.end(), {"-isystem", headers});
  }
  arguments.insert(arguments.end(), {"-I", shared_path("")});
  // The time goes into LibTorch's headers, so all sources form one translation unit.
  for (std::size_t i = 0; i + 1 < sources.size(); ++i)
    arguments.insert(arguments.end(), {"-include", shared_path(sources[i])});
  arguments.insert(arguments.end(), {shared_path(sources.back()), "-L", torch.root / "lib"});
  arguments.insert(arguments.end(), libraries.begin(), libraries.end());
  return {fmt::format("the {} for torch {}", name, torch.version), torch.root,
          fmt::format("{}-{}-{:016x}.so", name, replaced(torch.version, "/", "_"), stable_hash(identity)), arguments};
}

/// The worker preloads libexecutorch.so, so the adapter need not link it.
Recipe executorch_recipe(const ExecuTorchInstall& install) {
  Words arguments = flags_with({"-std=c++17", "-DC10_USING_CUSTOM_GENERATED_MACROS"});
  const std::string identity =
      fmt::format("{}{}{}", map_file(install.library).text(),
                  text_of_sources({"adapter/executorch.cpp", "memprobe/loader.h"}), join(arguments, " "));
  arguments.insert(arguments.end(), {"-I", shared_path(""), "-I", install.include, "-I",
                                     install.include / "executorch/runtime/core/portable_type/c10",
                                     shared_path("adapter/executorch.cpp")});
  return {"the adapter for ExecuTorch", install.include.parent_path(),
          fmt::format("executorch-{:016x}.so", stable_hash(identity)), arguments};
}

}  // namespace memprobe

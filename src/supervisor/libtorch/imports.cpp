#include "supervisor/libtorch/imports.h"

#include <algorithm>
#include <sstream>

#include "common/base/errors.h"
#include "supervisor/libtorch/elf_needs.h"
#include "supervisor/process/process.h"
#include "supervisor/verdict/diagnose.h"

namespace memprobe {

Words operator_libraries(const Words& loaded) {
  Words kept;
  std::set<std::string> linked;
  // A library that was loaded ahead of one that links it may lie where the loader would not look.
  for (auto path = loaded.rbegin(); path != loaded.rend(); ++path) {
    std::error_code ignored;
    if (!fs::is_regular_file(*path, ignored)) continue;
    const ElfNeeds needs = read_elf_needs(*path);
    if (!needs.registers_kernels && !linked.contains(fs::path(*path).filename())) continue;
    linked.insert(needs.libraries.begin(), needs.libraries.end());
    kept.insert(kept.begin(), *path);
  }
  return kept;
}

const Words& Imports::libraries_of(const std::string& module, const TorchInstall& torch) {
  Words& libraries = known_[{torch.python, module}];
  if (!libraries.empty()) return libraries;
  if (torch.python.empty())
    throw CannotCheck("an unpacked LibTorch has no Python; give --torch an environment, or --load the library");
  const Finished finished = run_to_end(
      {.arguments = {torch.python, "-B", shared_path("python/list_imported.py"), module, torch.root.parent_path()},
       .environment = {{"PYTHONSAFEPATH", ""}, {"TORCH_DEVICE_BACKEND_AUTOLOAD", "0"}}},
      kImportSeconds);
  if (!finished.succeeded)
    throw CannotCheck(quote(torch.python) + " cannot import " + quote(module) + describe_last_output(finished.output));
  Words loaded;
  std::istringstream paths(finished.answer);
  for (std::string path; std::getline(paths, path, '\0');) loaded.push_back(path);
  libraries = operator_libraries(loaded);
  if (libraries.empty())
    throw CannotCheck(quote(module) +
                      " loads no library that registers operators with TORCH_LIBRARY; what is written in Python or "
                      "bound with pybind11 takes memprobe run");
  return libraries;
}

}  // namespace memprobe

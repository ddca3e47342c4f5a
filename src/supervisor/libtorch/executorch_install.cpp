#include "supervisor/libtorch/executorch_install.h"

#include "common/base/errors.h"
#include "supervisor/process/process.h"
#include "supervisor/verdict/diagnose.h"

namespace memprobe {
namespace {

constexpr double kFindSeconds = 60;

// The package has no __init__.py, so any folder of that name is part of it.
constexpr const char* kFindExecuTorch = R"(
import importlib.util, os
spec = importlib.util.find_spec("executorch")
os.write(3, b"\n".join(map(os.fsencode, spec and spec.submodule_search_locations or [])))
)";

Words folders_known_to(const std::string& python) {
  if (!find_program(python)) return {};
  const Finished finished = run_to_end({.arguments = {python, "-c", kFindExecuTorch}}, kFindSeconds);
  if (!finished.succeeded)
    throw CannotCheck(quote(python) + " failed when it was asked where ExecuTorch is" +
                      describe_last_output(finished.output));
  return finished.answer.empty() ? Words() : split(finished.answer, '\n');
}

std::optional<ExecuTorchInstall> executorch_in(const Words& folders) {
  std::error_code ignored;
  for (const fs::path root : folders) {
    for (const char* library : {"lib/libexecutorch.so", "lib64/libexecutorch.so"}) {
      if (fs::exists(root / library, ignored))
        return ExecuTorchInstall{fs::absolute(root / "include"), fs::absolute(root / library)};
    }
  }
  return std::nullopt;
}

}  // namespace

ExecuTorchInstall find_executorch(const std::string& path) {
  std::error_code ignored;
  const bool is_folder = fs::is_directory(path, ignored);
  if (auto install = is_folder ? executorch_in({path, path + "/executorch"}) : std::nullopt) return *install;
  const Words packages = folders_known_to(path.empty() ? "python3" : (is_folder ? path + "/bin/python3" : path));
  if (auto install = executorch_in(packages)) return *install;
  if (!packages.empty())
    throw CannotCheck("the ExecuTorch in " + quote(packages[0]) +
                      " has no lib/libexecutorch.so, as the wheel of 1.6.0 has");
  throw CannotCheck(
      (path.empty() ? "python3 finds no ExecuTorch" : "--executorch " + quote(path) + " holds no ExecuTorch") +
      "; `pip install --no-deps executorch` is enough, and --executorch takes a venv, a Python or the package's "
      "folder");
}

}  // namespace memprobe

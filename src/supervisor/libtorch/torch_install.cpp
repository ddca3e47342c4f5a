#include "supervisor/libtorch/torch_install.h"

#include <algorithm>

#include "common/base/errors.h"
#include "supervisor/process/process.h"
#include "supervisor/verdict/diagnose.h"

namespace memprobe {
namespace {

constexpr double kPythonSeconds = 60;

// Finding a package does not import it, which would take a second.
constexpr const char* kFindPackages = R"(
import importlib.util, os
for name in ("torch", "torchvision"):
    spec = importlib.util.find_spec(name)
    os.write(3, os.fsencode(os.path.dirname(spec.origin) if spec and spec.origin else "") + b"\n")
)";

constexpr const char* kFindLibpython = R"(
import os, sys, sysconfig
folders = [sysconfig.get_config_var("LIBDIR") or "", os.path.join(sys.base_prefix, "lib")]
folders.append(os.path.join(folders[0], sysconfig.get_config_var("MULTIARCH") or ""))
name = "libpython%s.so.1.0" % sysconfig.get_config_var("LDVERSION")
os.write(3, os.fsencode(next((p for p in (os.path.join(f, name) for f in folders) if os.path.exists(p)), "")))
)";

bool is_there(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

/// The string that version.py assigns to `name`; empty when it is None or missing.
std::string python_constant(const fs::path& root, const char* name) {
  const std::string line = keyed_text(read_file(root / "version.py").value_or(""), name).value_or("");
  const auto first = line.find_first_of("'\"") + 1;
  return first == 0 ? "" : line.substr(first, line.find_first_of("'\"", first) - first);
}

std::string read_version(const fs::path& root) {
  if (std::string version = python_constant(root, "__version__"); !version.empty()) return version;
  if (const auto built = read_file(root / "build-version")) return std::string(trim(*built));
  for (const char* header : {"include/torch/headeronly/version.h", "include/torch/csrc/api/include/torch/version.h"}) {
    const std::string text = read_file(root / header).value_or("");
    Words parts;
    for (const char* part : {"MAJOR", "MINOR", "PATCH"}) {
      if (const auto number = keyed_text(text, std::string("#define TORCH_VERSION_") + part)) parts.push_back(*number);
    }
    if (parts.size() == 3) return join(parts, ".");
  }
  return "unknown";
}

/// The Python of the prefix that a package folder lies in, `PREFIX/lib/python3.X/site-packages/torch`.
std::string python_beside(const fs::path& package) {
  const fs::path versioned = package.parent_path().parent_path();
  const fs::path bin = versioned.parent_path().parent_path() / "bin";
  for (const fs::path& candidate : {bin / versioned.filename(), bin / "python3"}) {
    if (versioned.filename().string().starts_with("python") && find_program(candidate)) return candidate;
  }
  return "python3";
}

void require_libraries(const fs::path& root) {
  for (const char* name : {"lib/libtorch_cpu.so", "lib/libc10.so"}) {
    if (!is_there(root / name))
      throw CannotCheck(Obstacle::broken_torch, "the PyTorch in " + quote(root.string()) + " is broken: it has no " +
                                                    name + "; install it again, or name another with --torch PATH");
  }
}

std::optional<TorchInstall> from_folder(const fs::path& root) {
  if (!is_there(root / "lib/libtorch_cpu.so") && !is_there(root / "lib/libc10.so") && !is_there(root / "utils/data"))
    return std::nullopt;
  require_libraries(root);
  TorchInstall torch{.root = root, .version = read_version(root), .cuda_version = python_constant(root, "cuda")};
  if (is_there(root / "version.py")) {
    torch.python = python_beside(root);
    if (is_there(root.parent_path() / "torchvision")) torch.torchvision = root.parent_path() / "torchvision";
  }
  return torch;
}

std::optional<TorchInstall> from_python(const std::string& python) {
  const Finished finished = run_to_end({.arguments = {python, "-c", kFindPackages}}, kPythonSeconds);
  const Words folders = split(finished.answer, '\n');
  if (!finished.succeeded) {
    throw CannotCheck(Obstacle::broken_torch,
                      quote(python) + " is broken: it " +
                          (finished.wait_status ? describe_wait_status(*finished.wait_status) : "hung") +
                          " when it was asked where torch is" + describe_last_output(finished.output));
  }
  if (folders.size() < 2 || folders[0].empty()) return std::nullopt;
  require_libraries(absolute_path(folders[0]));
  auto torch = from_folder(absolute_path(folders[0]));
  torch->python = python;
  torch->torchvision = folders[1];
  return torch;
}

std::optional<TorchInstall> from_prefix(const fs::path& prefix) {
  std::vector<TorchInstall> found;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(prefix / "lib", ignored)) {
    if (entry.is_symlink(ignored) || !entry.path().filename().string().starts_with("python3")) continue;
    const fs::path root = entry.path() / "site-packages/torch";
    if (is_there(root / "lib/libtorch_cpu.so")) found.push_back(*from_folder(root));
  }
  // Starting Python takes longer, but it knows which of several it uses, and what a venv inherits.
  const auto python = find_program(prefix / "bin/python3");
  if (python && (found.size() != 1 || found[0].torchvision.empty())) {
    if (auto torch = from_python(*python)) return torch;
  }
  return found.empty() ? std::nullopt : std::optional(found[0]);
}

std::optional<TorchInstall> look_at(const fs::path& path) {
  std::error_code ignored;
  if (!fs::is_directory(path, ignored)) {
    const auto python = find_program(path);
    return python ? from_python(*python) : std::nullopt;
  }
  // A conda prefix has lib/libtorch_cpu.so too, so the Python package is looked for first.
  if (auto torch = from_prefix(path)) return torch;
  for (const fs::path& root : {path, path / "torch", path / "libtorch"}) {
    if (auto torch = from_folder(root)) return torch;
  }
  return std::nullopt;
}

}  // namespace

fs::path TorchInstall::library(const std::string& name) const {
  std::error_code ignored;
  return fs::canonical(root / "lib" / name, ignored);
}

fs::path TorchInstall::cxx_runtime() const {
  std::error_code ignored;
  const fs::path interpreter = fs::canonical(find_program(python).value_or(""), ignored);
  for (const fs::path& folder : {interpreter.parent_path().parent_path() / "lib", library("libc10.so").parent_path()}) {
    if (folder.is_absolute() && is_there(folder / "libstdc++.so.6")) return folder / "libstdc++.so.6";
  }
  return {};
}

TorchInstall find_torch_at(const std::string& path) {
  if (auto torch = look_at(path)) return *torch;
  const bool missing = !is_there(path) && !find_program(path);
  throw CannotCheck(
      Obstacle::unsuited_torch,
      "--torch " + quote(path) + (missing ? " does not exist" : " holds no LibTorch") +
          "; give a venv or conda prefix, a Python executable, a torch package folder or an unpacked LibTorch");
}

std::optional<TorchInstall> find_default_torch() {
  if (const auto prefix = wheel_prefix()) {
    if (auto torch = from_prefix(*prefix)) return torch;
  }
  if (auto torch = look_at("python3")) return torch;
  for (const fs::path& link : {helper_path("default-torch"), cache_path() / "default-torch"}) {
    std::error_code error;
    const fs::path target = fs::read_symlink(link, error);
    if (auto torch = error || !link.is_absolute() ? std::nullopt : look_at(link.parent_path() / target)) return torch;
  }
  return std::nullopt;
}

std::optional<TorchInstall> set_up_default_torch() {
  const std::string setup = environment_variable("MEMPROBE_TORCH_SETUP");
  if (setup.empty()) return std::nullopt;
  const Finished finished = run_to_end({.arguments = {setup}, .output_to_stderr = true, .grace_seconds = 20}, 1e9);
  if (auto torch = finished.succeeded ? find_default_torch() : std::nullopt) return *torch;
  throw CannotCheck(
      "there is no LibTorch, and installing one failed, as stderr shows; name your own with --torch PATH");
}

std::string find_libpython(const TorchInstall& torch) {
  if (torch.python.empty())
    throw CannotCheck(
        "it needs Python, and an unpacked LibTorch has none; give --torch the environment that it was built in");
  const Finished finished = run_to_end({.arguments = {torch.python, "-c", kFindLibpython}}, kPythonSeconds);
  if (finished.succeeded && !finished.answer.empty()) return finished.answer;
  throw CannotCheck("it needs the shared library of " + quote(torch.python) +
                    " (Debian's libpython3-dev), which was not found" + describe_last_output(finished.output));
}

}  // namespace memprobe

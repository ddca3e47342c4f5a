#include "supervisor/libtorch/torch_environment.h"

#include <algorithm>

#include "common/base/errors.h"
#include "supervisor/libtorch/back_ends.h"
#include "supervisor/libtorch/elf_needs.h"

namespace memprobe {
namespace {

constexpr const char* kSelftestNamespace = "memprobe_selftest";

/// Some operators compile their kernel on first use. NVRTC then opens its helpers by name alone, which finds those of
/// a wheel only if they are loaded already, as `import torch` sees to.
Words run_time_compilers(const TorchInstall& torch) {
  const std::string major = torch.cuda_version.substr(0, torch.cuda_version.find('.'));
  Words found;
  for (const char* pattern : {"libnvrtc-builtins.so.*", "libnvJitLink.so.*", "libnvrtc.so.*"}) {
    for (const std::string& wheel : Words{"cu" + major, "cuda_nvrtc", "nvjitlink"}) {
      std::error_code ignored;
      for (const auto& entry : fs::directory_iterator(torch.root.parent_path() / "nvidia" / wheel / "lib", ignored)) {
        const std::string name = entry.path().filename();
        if (matches_any(pattern, name) && name.find(".so." + major) != std::string::npos) found.push_back(entry.path());
      }
    }
  }
  return found;
}

}  // namespace

TorchEnvironment::TorchEnvironment(std::string path, const Settings& settings, LibraryCache& cache, Imports& imports)
    : path_(std::move(path)),
      user_libraries_(settings.libraries),
      modules_(settings.imports),
      back_end_(settings.back_end),
      may_install_(settings.may_install_torch),
      cache_(cache),
      imports_(imports) {}

void TorchEnvironment::require_cuda() {
  const TorchInstall& torch = install();
  if (back_end_.empty() && torch.library("libtorch_cuda.so").empty()) {
    throw CannotCheck(Obstacle::no_gpu, "no CUDA in LibTorch: torch " + torch.version +
                                            " is a CPU-only build; give --torch one that was built for CUDA");
  }
}

const TorchInstall& TorchEnvironment::install(bool may_install) {
  if (install_) return *install_;
  if (failure_) throw CannotCheck(*failure_);
  try {
    install_ = path_.empty() ? find_default_torch() : find_torch_at(path_);
    if (!install_ && may_install && may_install_) install_ = set_up_default_torch();
    if (!install_)
      throw CannotCheck(Obstacle::no_torch,
                        "no LibTorch: python3 cannot import torch; name one with --torch PATH or MEMPROBE_TORCH");
  } catch (const CannotCheck& error) {
    // A case that may not install says nothing about a later one that may.
    if (may_install || !path_.empty()) failure_ = error.trouble();
    throw;
  }
  return *install_;
}

void TorchEnvironment::load() {
  const TorchInstall& torch = install();
  if (failure_) throw CannotCheck(*failure_);
  if (!adapter_.empty()) return;
  std::string context;
  try {
    context = "--import: ";
    for (const std::string& module : back_end_.empty() ? modules_ : Words()) {
      for (const std::string& library : imports_.libraries_of(module, torch)) add_library(library, true);
    }
    context = "--load: ";
    for (const std::string& library : user_libraries_) add_library(library, true);
    context.clear();
    adapter_ = cache_.get(torch_recipe(TorchLibrary::adapter, torch));
  } catch (const CannotCheck& error) {
    failure_ = {error.trouble().obstacle, context + error.what()};
    throw CannotCheck(*failure_);
  }
}

/// An extension counts on `import torch` having loaded what it links, so those libraries are noted to go first.
void TorchEnvironment::add_library(const std::string& path, bool from_user) {
  const ElfNeeds needs = read_elf_needs(path);
  try {
    if (needs.calls_python && libpython_.empty() && back_end_.empty()) libpython_ = find_libpython(*install_);
  } catch (const CannotCheck& error) {
    throw CannotCheck("cannot load " + quote(path) + ": " + error.what());
  }
  linked_.insert(needs.libraries.begin(), needs.libraries.end());
  specs_.clear();
  extensions_.push_back({path, from_user, needs.calls_asan, needs.registers_kernels});
}

Words TorchEnvironment::libraries_of_namespace(const std::string& name, bool with_asan) {
  if (name == kSelftestNamespace)
    return {cache_.get(torch_recipe(with_asan ? TorchLibrary::asan_selftest : TorchLibrary::selftest, *install_))};
  if (name != "torchvision" && name != "image") return {};
  const std::string stem = name == "image" ? "image" : "_C";
  Words found;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(install_->torchvision, ignored)) {
    if (entry.path().extension() == ".so" && entry.path().filename().string().starts_with(stem))
      found.push_back(fs::canonical(entry, ignored));
  }
  if (const fs::path built = install_->library("libtorchvision.so"); found.empty() && !built.empty())
    found.push_back(built);
  if (found.empty() && !install_->torchvision.empty())
    throw CannotCheck(Obstacle::broken_torch, "the torchvision in " + quote(install_->torchvision.string()) +
                                                  " is broken: it has no " + stem + ".so");
  if (found.empty())
    throw CannotCheck(Obstacle::no_torch, "no torchvision: torchvision is not installed with torch " +
                                              install_->version + "; install it, or --load its library");
  std::sort(found.begin(), found.end());
  return found;
}

void TorchEnvironment::include_library_for(const std::string& operator_name, bool with_asan) {
  load();
  std::string name = operator_name.substr(0, operator_name.find("::"));
  // With a mistyped "torchvision", its operators should be among the near matches.
  if (name != "torchvision" && !install_->torchvision.empty() && name.size() > 8 &&
      !near_matches(name, {"torchvision"}, 1).empty())
    name = "torchvision";
  if (namespaces_.contains(name)) return;
  for (const std::string& library : libraries_of_namespace(name, with_asan)) add_library(library, false);
  namespaces_.insert(name);
}

WorkerSpec TorchEnvironment::worker_spec(int threads, std::optional<int> gpu) {
  if (gpu) require_cuda();
  load();
  auto [entry, is_new] = specs_.try_emplace(gpu.has_value());
  if (is_new) {
    entry->second = back_end_.empty() ? bare_worker_spec() : hosted_spec();
    if (back_end_.empty()) entry->second.setup.libraries = load_order(gpu.has_value());
    entry->second.setup.adapter = adapter_;
    entry->second.setup.extensions = extensions_;
  }
  WorkerSpec spec = entry->second;
  spec.setup.threads = threads;
  spec.setup.gpu = gpu.value_or(-1);
  return spec;
}

/// Python loads LibTorch and the modules. It is named here only for an extension that does not link it.
WorkerSpec TorchEnvironment::hosted_spec() const {
  return {.setup = {.libraries = {{install_->library("libc10.so")}, {install_->library("libtorch_cpu.so")}},
                    .torch_version = install_->version,
                    .back_end = back_end_},
          .cxx_runtime = install_->cxx_runtime(),
          .environment = {{"PYTHONSAFEPATH", ""}},
          .host = back_end_command(helper_path("libmemprobe-hosted-worker.so"), *install_, modules_)};
}

WorkerSpec TorchEnvironment::bare_worker_spec() {
  const TorchInstall& torch = install();
  return {.setup = {.libraries = load_order(false), .torch_version = torch.version},
          .cxx_runtime = torch.cxx_runtime()};
}

/// As in Python, only the interpreter and what libtorch_global_deps.so links are global.
std::vector<Library> TorchEnvironment::load_order(bool with_cuda) const {
  std::vector<Library> libraries;
  const auto add = [&, all_global = !environment_variable("TORCH_USE_RTLD_GLOBAL").empty()](const std::string& path,
                                                                                            bool global = false) {
    if (!path.empty()) libraries.push_back({path, global || all_global});
  };
  // In some CUDA builds that is gigabytes of NVIDIA's libraries, which LibTorch's own CPU kernels do without.
  if (with_cuda || has_user_libraries() || install_->cuda_version.empty())
    add(install_->library("libtorch_global_deps.so"), true);
  for (const std::string& path : with_cuda ? run_time_compilers(*install_) : Words()) add(path);
  add(libpython_, true);
  add(install_->library("libc10.so"));
  add(install_->library("libtorch_cpu.so"));
  if (with_cuda) add(install_->library("libtorch_cuda.so"));
  for (const std::string& name : linked_) {
    const bool stand_in = name == "libtorch_python.so" && libpython_.empty();
    add(stand_in ? helper_path("libmemprobe-python-stand-in.so") : install_->library(name));
  }
  // The selftest's operators look for its kernels among the global symbols.
  if (with_cuda && namespaces_.contains(kSelftestNamespace)) add(helper_path("libmemprobe-planted-kernels.so"), true);
  return libraries;
}

}  // namespace memprobe

#include "runner/torch_environment.h"

#include <algorithm>

#include "core/errors.h"
#include "runner/elf_needs.h"
#include "runner/second_opinions.h"

namespace memprobe {

TorchEnvironment::TorchEnvironment(std::string path, Words user_libraries, bool may_install, LibraryCache& cache)
    : path_(std::move(path)), user_libraries_(std::move(user_libraries)), may_install_(may_install), cache_(cache) {}

TorchInstall TorchEnvironment::install(bool may_install) {
  const std::scoped_lock lock(mutex_);
  return find(may_install);
}

TorchInstall TorchEnvironment::found() {
  const std::scoped_lock lock(mutex_);
  return install_.value_or(TorchInstall{});
}

void TorchEnvironment::require_cuda() {
  const TorchInstall torch = install();
  if (torch.library("libtorch_cuda.so").empty()) {
    throw CannotCheck(kNoCuda + std::string("in LibTorch: torch ") + torch.version +
                      " is a CPU-only build; give --torch one that was built for CUDA");
  }
}

const TorchInstall& TorchEnvironment::find(bool may_install) {
  if (install_) return *install_;
  if (!failure_.empty()) throw CannotCheck(failure_);
  try {
    install_ = path_.empty() ? find_default_torch() : find_torch_at(path_);
    if (!install_ && may_install && may_install_) install_ = set_up_default_torch();
    if (!install_)
      throw CannotCheck(kNoTorch +
                        std::string("python3 cannot import torch; name one with --torch PATH or MEMPROBE_TORCH"));
  } catch (const CannotCheck& error) {
    // A case that may not install says nothing about a later one that may.
    if (may_install || !path_.empty()) failure_ = error.what();
    throw;
  }
  return *install_;
}

void TorchEnvironment::load() {
  const TorchInstall& torch = find(true);
  if (!failure_.empty()) throw CannotCheck(failure_);
  if (!adapter_.empty()) return;
  std::string context;
  try {
    context = "--load: ";
    for (const std::string& library : user_libraries_) add_library(library, true);
    context.clear();
    adapter_ = cache_.get(TorchLibrary::adapter, torch);
  } catch (const CannotCheck& error) {
    failure_ = context + error.what();
    throw CannotCheck(failure_);
  }
}

/// An extension counts on `import torch` having loaded what it links, so those libraries are noted to go first.
void TorchEnvironment::add_library(const std::string& path, bool from_user) {
  const ElfNeeds needs = read_elf_needs(path);
  try {
    if (needs.calls_python && libpython_.empty()) libpython_ = find_libpython(*install_);
  } catch (const CannotCheck& error) {
    throw CannotCheck("cannot load " + quote(path) + ": " + error.what());
  }
  linked_.insert(needs.libraries.begin(), needs.libraries.end());
  load_orders_.clear();
  extensions_.push_back({path, from_user, needs.calls_asan});
}

Words TorchEnvironment::libraries_of_namespace(const std::string& name, HeapWatch watch) {
  if (name == "memprobe_selftest") {
    Words libraries{
        cache_.get(watch == HeapWatch::asan ? TorchLibrary::asan_selftest : TorchLibrary::selftest, *install_)};
    const fs::path kernels = helper_path("libmemprobe-planted-kernels.so");
    if (!install_->library("libtorch_cuda.so").empty() && fs::exists(kernels)) libraries.push_back(kernels);
    return libraries;
  }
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
  if (found.empty())
    throw CannotCheck(kNoTorchvision + std::string("torchvision is not installed with torch ") + install_->version +
                      "; install it, or --load its library");
  std::sort(found.begin(), found.end());
  return found;
}

void TorchEnvironment::include_library_for(const std::string& operator_name, HeapWatch watch) {
  const std::scoped_lock lock(mutex_);
  load();
  std::string name = operator_name.substr(0, operator_name.find("::"));
  // With a mistyped "torchvision", its operators should be among the near matches.
  if (name != "torchvision" && !install_->torchvision.empty() && name.size() > 8 &&
      !near_matches(name, {"torchvision"}, 1).empty())
    name = "torchvision";
  if (namespaces_.contains(name)) return;
  for (const std::string& library : libraries_of_namespace(name, watch)) add_library(library, false);
  namespaces_.insert(name);
}

std::string TorchEnvironment::asan_runtime() {
  const std::scoped_lock lock(mutex_);
  if (asan_runtime_.empty()) asan_runtime_ = find_asan_runtime({linked_.begin(), linked_.end()});
  return asan_runtime_;
}

WorkerSetup TorchEnvironment::worker_setup(int threads, HeapWatch watch, std::optional<int> gpu) {
  if (gpu) require_cuda();
  const std::scoped_lock lock(mutex_);
  load();
  Words& libraries = load_orders_[gpu.has_value()];
  if (libraries.empty()) libraries = load_order(gpu.has_value());
  return {libraries, adapter_, extensions_, threads, watch, gpu.value_or(-1)};
}

Words TorchEnvironment::load_order(bool with_cuda) const {
  Words libraries{install_->library("libc10.so"), install_->library("libtorch_cpu.so"), libpython_};
  if (with_cuda) libraries.push_back(install_->library("libtorch_cuda.so"));
  for (const std::string& name : linked_) {
    const bool stand_in = name == "libtorch_python.so" && libpython_.empty();
    libraries.push_back(stand_in ? helper_path("libmemprobe-python-stand-in.so") : install_->library(name));
  }

  std::erase(libraries, "");
  return libraries;
}

}  // namespace memprobe

#pragma once

#include <map>

#include <optional>
#include <set>
#include <string>

#include "common/base/text.h"

#include "memprobe/obstacle.h"
#include "supervisor/libtorch/imports.h"
#include "supervisor/libtorch/library_cache.h"
#include "supervisor/libtorch/torch_install.h"
#include "supervisor/process/worker_spec.h"
#include "supervisor/verdict/settings.h"

namespace memprobe {

/// One LibTorch and the operator libraries to load with it. Nothing is looked for until a case needs it, and a failure
/// is remembered.  Every function may throw CannotCheck.
class TorchEnvironment {
 public:
  /// An empty `path` stands for the default LibTorch.
  TorchEnvironment(std::string path, const Settings& settings, LibraryCache& cache, Imports& imports);

  /// `may_install` allows a download when there is no LibTorch.
  const TorchInstall& install(bool may_install = true);
  /// Its fields are empty until the LibTorch has been found.
  [[nodiscard]] TorchInstall found() const { return install_.value_or(TorchInstall{}); }
  /// Throws unless it has CUDA kernels, or the device is a back end's.
  void require_cuda();
  /// Empty on the CPU and for NVIDIA's GPUs.
  [[nodiscard]] const std::string& back_end() const { return back_end_; }
  [[nodiscard]] const Words& modules() const { return modules_; }

  /// From now on, loads the library that memprobe knows for the operator's namespace, if it knows one.
  void include_library_for(const std::string& operator_name, bool with_asan);
  [[nodiscard]] bool has_user_libraries() const { return !user_libraries_.empty() || !modules_.empty(); }

  /// A worker that has LibTorch, the adapter and the operator libraries, and no detector.
  WorkerSpec worker_spec(int threads, std::optional<int> gpu);
  /// One that loads LibTorch alone, which needs no compiler.
  WorkerSpec bare_worker_spec();
  /// The names of the libraries that the operator libraries link.
  [[nodiscard]] const std::set<std::string>& linked_libraries() const { return linked_; }

 private:
  void load();
  [[nodiscard]] WorkerSpec hosted_spec() const;
  [[nodiscard]] std::vector<Library> load_order(bool with_cuda) const;
  void add_library(const std::string& path, bool from_user);
  Words libraries_of_namespace(const std::string& name, bool with_asan);

  std::string path_;
  Words user_libraries_;
  Words modules_;
  std::string back_end_;
  bool may_install_;
  std::optional<TorchInstall> install_;
  std::optional<Trouble> failure_;
  LibraryCache& cache_;
  Imports& imports_;
  std::string adapter_;
  std::vector<Extension> extensions_;

  std::set<std::string> linked_;
  std::string libpython_;
  std::map<bool, WorkerSpec> specs_;  ///< by whether CUDA is wanted
  std::set<std::string> namespaces_;
};

}  // namespace memprobe
